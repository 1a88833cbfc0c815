// The instructions that group and await asynchronous work, which are alike in every family.
#pragma once

#include "ptxsim/machine/warp.hpp"

namespace ptxsim {

// Where the instruction is `.sync.aligned`, the body waits for the whole warp.
template <class Body>
Action perhaps_aligned(Decoder& decoder, const Body& body) {
  decoder.ignore({"sync"});
  return [=, is_aligned = decoder.take("aligned")](Warp& warp) {
    if (!is_aligned || warp.converge_aligned()) body(warp);
  };
}

template <WorkQueue Warp::* kQueue>
Action commit_group(Decoder& decoder) {
  return perhaps_aligned(decoder, [](Warp& warp) { (warp.*kQueue).commit(); });
}

template <WorkQueue Warp::* kQueue>
Action wait_for_groups(Decoder& decoder) {
  return perhaps_aligned(decoder,
                         [latest = decoder.constant()](Warp& warp) { (warp.*kQueue).wait_for_groups(latest); });
}

template <WorkQueue Warp::* kQueue>
Action wait_for_all(Decoder& decoder) {
  return perhaps_aligned(decoder, [](Warp& warp) { (warp.*kQueue).wait_for_all(); });
}

}  // namespace ptxsim
