/* Memory on the first GPU if heedful can use one and this program was built WITH_CUDA, else on the CPU.
 * Any failure ends the program. */
#ifndef DEVICE_H
#define DEVICE_H

#include <heedful/heedful.h>

void check(heedful_status status);

heedful_device open_device(void);
/* Frees all that device_copy has returned. */
void close_device(void);

/* A copy of host memory, or zeros for NULL. */
void* device_copy(const void* source, size_t bytes);
/* Waits for the device. */
void copy_to_host(void* destination, const void* source, size_t bytes);

#endif
