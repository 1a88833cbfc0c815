#include "cuda/common/gpu_backend.hpp"

#include <optional>
#include <utility>

#include "core/error.hpp"
#include "core/records.hpp"
#include "cuda/common/combine.hpp"
#include "cuda/common/operations.hpp"
#include "cuda/common/slot_clashes.hpp"
#include "cuda/common/support.hpp"
#include "cuda/packed/launch.hpp"
#include "cuda/sparse/dense_squares.hpp"
#include "plan/listed_keys.hpp"
#include "plan/planner.hpp"

namespace heedful::gpu {
namespace {

// A caller's plan.
struct Plan {
  int64_t* shared_keys;  // The C ABI promises this at the plan's start.
  std::byte* clashes;
  plan::PlanMemory lists;
  size_t bytes;

  // Layers may differ in their sparse options, so the layout does not depend on those.
  static Plan at(const void* memory, const core::Problem& problem, int32_t sms) {
    if (problem.sparsity != nullptr) {
      core::Problem dense = problem;
      dense.sparsity = nullptr;
      return at(memory, dense, sms);
    }
    const auto start = reinterpret_cast<uintptr_t>(memory);
    plan::Allocator allocator(__builtin_bit_cast(const void*, start + sizeof(int64_t)));
    return {__builtin_bit_cast(int64_t*, start), allocator.take<std::byte>(slot_clashes_bytes(problem)),
            plan::take_plan(allocator, problem, sms, plan::may_share(problem)), allocator.bytes()};
  }
};

struct Workspace {
  SharedCounter* counter;
  std::byte* scratch;
  std::byte* key_copy;
  plan::PlanMemory own_plan;  // used if the caller gave no plan, or one for other tiles
  plan::Partials partials;
  sparse::DenseSquares squares;
  sparse::Unions unions;
  size_t bytes;

  // `problem` is the call as it is scheduled.
  static Workspace at(void* memory, const core::Problem& given, const core::Problem& problem, int32_t sms,
                      size_t scratch_bytes) {
    plan::Allocator allocator(memory);
    // The size must not depend on whether counting the visited tiles pays.
    core::Problem planned = problem;
    planned.scheduling.plans_itself = plan::Visits::of(given) || given.scoring.mask || given.scoring.bias;
    return {reinterpret_cast<SharedCounter*>(allocator.take<std::byte>(kCounterBytes)),
            allocator.take<std::byte>(core::max<size_t>(scratch_bytes, 1)),
            allocator.take<std::byte>(plan::key_copy_bytes(problem)),
            plan::take_plan(allocator, planned, sms, false),
            plan::take_partials(allocator, problem, sms),
            sparse::DenseSquares::take(allocator, given, sms),
            sparse::Unions::take(allocator, given),
            allocator.bytes()};
  }
};

// The result is valid until this thread's next call.
std::string_view kernel_names(const Offers& offers, const plan::Route& route, const Offer* bare) {
  thread_local std::string names;
  names.clear();
  for (const int index : {plan::kPrompts, plan::kSteps}) {
    const plan::ListRoute& list = route.at(index);
    if (!list) continue;
    names.append(names.empty() ? "" : " + ").append(offers[list].name);
    if (offers.pairs_groups(list) || (index == plan::kPrompts && list.cluster > 1)) names += " multicast";
    if (offers[list].gathers) names += " gathered";
    if (const Offer* const second = offers.for_unshared(list)) names.append(" + ").append(second->name);
  }
  if (route[plan::kSteps].splits > 1 || route[plan::kPrompts].splits > 1) names += ", split-KV";
  if (bare != nullptr) names.append(", or ").append(bare->name);
  return names;
}

Call call_of(const core::Problem& problem, const plan::ListRoute& list, const plan::Task* table,
             const Workspace& workspace, const core::Execution& execution) {
  Call call{.tasks = plan::task_list(problem, list, table),
            .planned_queue = nullptr,
            .queue = {},
            .is_void = nullptr,
            .counter = workspace.counter,
            .partials = workspace.partials,
            .shared_tasks = nullptr,
            .stacked = nullptr,
            .predecessor = Predecessor::kUnknown,
            .may_stack = plan::can_stack(problem),
            .queries_vectorized = has_vectorized_queries(problem),
            .output_in_chunks = has_16_bit_output_in_chunks(problem),
            .errors = execution.errors,
            .problem = problem};
  if (list.dispatch == plan::Dispatch::kQueue && table == nullptr) call.queue = plan::uniform_queue(problem, list);
  return call;
}

bool append(const core::AppendProblem& problem, const core::Execution& execution) {
  return core::is_records(problem.v.dtype) ? append_records(problem, execution) : gpu::append_kv(problem, execution);
}

Grid grid_of(const Offers& offers, const plan::ListRoute& list, const plan::Machine& machine) {
  const bool follows_chains = list.dispatch == plan::Dispatch::kChains;
  return {.ctas = static_cast<uint32_t>((follows_chains ? list.group_clusters : list.clusters) * list.cluster),
          .cluster = static_cast<uint32_t>(offers.pairs_groups(list) ? 2 : list.cluster),
          .rows = static_cast<uint32_t>(follows_chains ? list.chains : 1),
          .uses_pdl = machine.has_pdl};
}

// Whether a route is one launch of a kernel with a queue.
bool is_one_launch(const plan::Route& route) { return !route[plan::kSteps] && route[plan::kPrompts].splits == 1; }

// Whether a call's items follow from its shapes, with nothing to look up or append first.
bool is_self_contained(const core::Problem& problem) {
  return !plan::needs_plan(problem) && !core::has_lookups(problem) && !problem.k_new && problem.sparsity == nullptr;
}

}  // namespace

// The kernel that runs in place of all the others if a call's dense tensor proves to change no score, or only to pad
// the keys.
struct GpuBackend::BareKernel {
  Offer offer;
  plan::ListRoute list;
  Grid grid;
};

struct GpuBackend::Routed {
  plan::Machine machine;
  Offers offers;
  plan::Route route{};  // empty for FP16 accumulation (cuda/packed), which has no tasks
  // Where `route` is for a plan of the call's own that counts the visited tiles, this is the one for a caller's plan.
  std::optional<plan::Route> by_lengths{};
  std::optional<core::Problem> stand_in{};  // for a call with key lists
  bool classifies = false;                  // The kernels take the call's dense mask as a block mask.
  std::optional<BareKernel> bare{};

  // This is for a route with one kernel.
  int32_t item_queries() const {
    return route[route[plan::kSteps] ? plan::kSteps : plan::kPrompts].tiling.item_queries();
  }
  float time() const { return route[plan::kSteps].time + route[plan::kPrompts].time; }
  const core::Problem& scheduled(const core::Problem& problem) const { return stand_in ? *stand_in : problem; }
  void scheduled(const core::Problem&&) const = delete;
  // A caller's plan has no room for a stand-in's tasks.
  plan::Route planned_route() const { return stand_in ? plan::Route{} : by_lengths.value_or(route); }
};

std::string GpuBackend::detail(int32_t device) const {
  const Device& gpu = devices().list[device];
  if (runs_on(device)) return gpu.name;
  return core::concat("needs compute capability ", capabilities(), ", and the ", gpu.name, " has ",
                      gpu.compute_capability / 10, ".", gpu.compute_capability % 10);
}

GpuBackend::Routed GpuBackend::route(const core::Problem& problem, int32_t device) const {
  check_support(problem);
  Routed routed = route_as_given(problem, device);
  if (sums_in_fp16(problem)) return routed;
  plan::Allocator sizer(nullptr);
  if (const auto squares = sparse::DenseSquares::take(sizer, problem, routed.machine.sms)) {
    core::Sparsity sparsity;
    const Routed classified = route_as_given(squares.apply_for_route(problem, sparsity), device);
    const auto find_bare = [&] {
      return is_one_launch(classified.route) ? bare_kernel(squares.without_tensor(problem), device) : std::nullopt;
    };
    // A tensor that can be padding mostly is. Any other needs its bare kernel only once sorting is known to pay.
    const std::optional<BareKernel> expected = squares.may_be_padding() ? find_bare() : std::nullopt;
    if (squares.pays(routed.machine, expected ? expected->list.time : classified.time(), routed.time(),
                     static_cast<bool>(routed.route[plan::kPrompts]), expected.has_value())) {
      routed = classified;
      routed.classifies = true;
      routed.bare = squares.may_be_padding() ? expected : find_bare();
    }
  }
  if ((routed.classifies || plan::Visits::of(problem)) && plan::pays_to_count_visits(problem, routed.route)) {
    core::Problem counted = problem;
    counted.scheduling.plans_itself = true;
    routed.by_lengths =
        std::exchange(routed.route, plan::choose_route(counted, routed.machine, routed.offers.shapes()));
  }
  return routed;
}

std::optional<GpuBackend::BareKernel> GpuBackend::bare_kernel(const core::Problem& bare, int32_t device) const {
  if (!is_self_contained(bare) || scratch_bytes(bare) != 0) return std::nullopt;
  const Routed routed = route_as_given(bare, device);
  if (!is_one_launch(routed.route)) return std::nullopt;
  const plan::ListRoute& list = routed.route[plan::kPrompts];
  return BareKernel{routed.offers[list], list, grid_of(routed.offers, list, routed.machine)};
}

GpuBackend::Routed GpuBackend::route_as_given(const core::Problem& problem, int32_t device) const {
  const Device& gpu = devices().list[device];
  Routed routed{.machine = machine_of(problem.scheduling, gpu, has_pdl()), .offers = {}};
  if (sums_in_fp16(problem)) return routed;
  offer_kernels(problem, {gpu, routed.machine}, routed.offers);
  if (routed.offers.shapes().empty()) {
    core::fail(HEEDFUL_UNSUPPORTED, "no kernel for this call fits the ", gpu.name, "'s shared memory");
  }
  if (core::has_lists(problem)) routed.stand_in = plan::scheduled_for_lists(problem);
  routed.route = plan::choose_route(routed.scheduled(problem), routed.machine, routed.offers.shapes());
  return routed;
}

core::KernelChoice GpuBackend::choose(const core::Problem& problem, int32_t device) const {
  const Routed routed = route(problem, device);
  const int32_t sms = routed.machine.sms;
  const size_t plan_bytes = Plan::at(nullptr, problem, sms).bytes;
  if (sums_in_fp16(problem)) {
    const packed::Route chosen = packed::route(problem);
    return {chosen.kernel, chosen.workspace_bytes, plan_bytes, plan::plan_shape(routed.route)};
  }
  return {kernel_names(routed.offers, routed.route, routed.bare ? &routed.bare->offer : nullptr),
          Workspace::at(nullptr, problem, routed.scheduled(problem), sms, scratch_bytes(problem)).bytes, plan_bytes,
          plan::plan_shape(routed.planned_route())};
}

void GpuBackend::update_plan(const core::Problem& problem, const core::Execution& execution, void* memory) const {
  const DeviceScope scope(execution.device);
  const Routed routed = route(problem, execution.device);
  const Plan plan = Plan::at(memory, problem, routed.machine.sms);
  if (plan::needs_plan(problem)) find_slot_clashes(problem, plan.clashes, execution);
  make_plan(problem,
            plan::PlanRequest::of(problem, routed.machine, routed.planned_route(), plan.lists, plan.shared_keys),
            execution);
}

void GpuBackend::attend(const core::Problem& given, const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  const Routed routed = route(given, execution.device);
  const plan::Machine& machine = routed.machine;
  core::Problem problem = given;
  problem.scheduling.plans_itself = routed.by_lengths.has_value();
  plan::PlanMemory lists{};
  if (problem.scheduling.plan != nullptr) {
    const Plan plan = Plan::at(problem.scheduling.plan, given, machine.sms);
    if (problem.k_new) problem.scheduling.clashes = reinterpret_cast<const core::SlotClash*>(plan.clashes);
    lists = plan.lists;
  }
  if (sums_in_fp16(problem)) return packed::pack_and_attend(problem, lists.sequences, execution);

  const core::Problem& scheduled = routed.scheduled(problem);
  const Workspace workspace =
      Workspace::at(execution.workspace, problem, scheduled, machine.sms, scratch_bytes(problem));
  if (routed.stand_in) lists = {};
  const bool has_queries = problem.q.outers != 0 && problem.q.tokens != 0;
  const bool finds_padding = routed.bare && workspace.squares.may_be_padding();
  core::Sparsity classified;
  if (routed.classifies) {
    const sparse::DenseSquares squares = workspace.squares.fitted_to(routed.route);
    if (finds_padding) {
      sparse::find_padding(squares, given.batching.batch, execution);
    } else {
      sparse::classify(squares, machine.sms, execution);
    }
    problem = squares.apply(problem, classified);
  }
  const int32_t* const is_void = routed.bare ? &workspace.squares.verdict->voids_others : nullptr;
  if (const int32_t sharers = routed.item_queries(); routed.stand_in && has_queries && sharers > 1) {
    sparse::find_unions(problem, workspace.unions, sharers, execution);
  }
  // A layer whose options lead to other tiles than its plan's needs tasks of its own.
  const bool has_tasks = scheduled.scheduling.plan != nullptr && !routed.by_lengths &&
                         problem.scheduling.plan_shape == plan::plan_shape(routed.route);
  if (has_queries && plan::needs_plan(scheduled) && !has_tasks) {
    lists = plan::warps_can_plan(scheduled, routed.route, machine.sms) ? plan::PlanMemory{} : workspace.own_plan;
    if (lists.header != nullptr) {
      auto request = plan::PlanRequest::of(scheduled, machine, routed.route, lists);
      request.visits = plan::Visits::of(problem);
      request.is_void = is_void;
      make_plan(scheduled, request, execution);
    }
  }
  const bool appended = problem.k_new && append(core::append_of(problem), execution);
  if (!has_queries) return;
  Predecessor predecessor = appended ? Predecessor::kAppend : Predecessor::kUnknown;
  if (plan::reads_key_copy(problem)) {
    problem.k = plan::key_copy(given, workspace.key_copy);
    copy_rotated_keys(given, problem.k, execution);
    predecessor = Predecessor::kUnknown;
  }

  if (routed.bare) {
    const core::Problem bare = workspace.squares.without_tensor(given);
    const auto& [offer, list, grid] = *routed.bare;
    Call call = call_of(bare, list, nullptr, workspace, execution);
    call.is_void = &workspace.squares.verdict->voids_bare;
    if (finds_padding) call.tasks.uniform.padded = workspace.squares.padded;
    offer.launch({offer, list, call, bare, workspace.unions, grid, workspace.scratch, execution});
  }
  for (const int index : {plan::kPrompts, plan::kSteps}) {
    const plan::ListRoute& list = routed.route.at(index);
    if (!list) continue;
    Call call = call_of(scheduled, list, lists.lists[index].tasks, workspace, execution);
    if (list.stack_queries != 0) call.shared_tasks = lists.sharing.tasks;
    call.stacked = lists.sharing.queries;
    call.predecessor = predecessor;
    call.is_void = is_void;
    if (lists.header != nullptr) call.planned_queue = &lists.header->queue;
    const Offer& offer = routed.offers[list];
    const auto launch = [&](const Offer& own, sparse::Takes takes) {
      own.launch({own, list, call, problem, workspace.unions, grid_of(routed.offers, list, machine), workspace.scratch,
                  execution, takes});
    };
    const Offer* const second = routed.offers.for_unshared(list);
    launch(offer, second != nullptr ? sparse::Takes::kShared : sparse::Takes::kAll);
    if (second != nullptr) {
      // The first lets it start without having waited for an append.
      call.predecessor = appended ? Predecessor::kUnknown : Predecessor::kOtherItems;
      launch(*second, sparse::Takes::kUnshared);
    }
    predecessor = Predecessor::kOtherItems;
  }
  combine(scheduled, machine, routed.route, lists, workspace.partials, execution);
}

void GpuBackend::pack(std::span<const core::PackProblem> problems, const core::Execution& execution) const {
  // V has the type of K.
  check_type(problems.front().operand == core::Operand::kQueries ? "q" : "k", problems.front().source);
  const DeviceScope scope(execution.device);
  packed::pack(problems, execution);
}

void GpuBackend::attend_packed(const core::Problem& problem, const core::PackedOperands& operands,
                               const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  packed::attend(problem, operands, execution);
}

void GpuBackend::append_kv(const core::AppendProblem& problem, const core::Execution& execution) const {
  if (core::is_records(problem.v.dtype)) check_layout("records", problem.v);
  const DeviceScope scope(execution.device);
  append(problem, execution);
}

void GpuBackend::apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  gpu::apply_rotary(problem, execution);
}

void GpuBackend::merge_states(const core::MergeProblem& problem, const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  gpu::merge_states(problem, execution);
}

}  // namespace heedful::gpu
