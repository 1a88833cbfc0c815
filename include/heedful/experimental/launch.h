/* How epilogue.cuh reaches the library. Nothing under heedful/experimental is stable, and it must come from the same
 * version of heedful as the library. */
#ifndef HEEDFUL_EXPERIMENTAL_LAUNCH_H
#define HEEDFUL_EXPERIMENTAL_LAUNCH_H

#include "heedful/heedful.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Checks the call as heedful_attention_packed does, but only describes its launch, in the `bytes` at `launch`. */
HEEDFUL_API heedful_status heedful_experimental_prepare_launch(const heedful_attention_packed_args* args,
                                                               const heedful_execution* execution, void* launch,
                                                               size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
