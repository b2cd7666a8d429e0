"""Every private or version-dependent name of torch that shardwise uses. Each has a test."""

from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from shardwise._torch.autograd import (
    after_backward,
    backward_has_targets,
    computing_gradients,
    gradient_hooks,
    in_backward,
    mark_as_not_the_users,
    on_backward_error,
    outside_user_modes,
    pop_saved_hooks,
    priority,
    profiling,
    push_saved_hooks,
    saved_hooks_allowed,
    set_priority,
    top_saved_hooks,
)
from shardwise._torch.dtensors import (
    arrived,
    can_join,
    cut_of,
    dtensor_handlers,
    dtensor_spec,
    joined_mesh,
    local_of,
    local_or_self,
    make_dtensor,
    merged_mesh,
    spec_of,
    strided_rows,
    take_local,
)
from shardwise._torch.dynamo import never_compiled, never_compiled_itself, untraced
from shardwise._torch.gradients import (
    OpenGradScaler,
    foreach_operators,
    fused_optimizer_operators,
    multiply_each_,
    norm_of_each,
    optimizer_of_groups,
    unscale_and_check_,
)
from shardwise._torch.groups import (
    abort_group,
    abort_world,
    all_gather_single,
    backend_for,
    checks_collectives,
    coalesced,
    group_timeout,
    groups_on,
    has_hung_up,
    private_group,
    reduce_scatter_single,
)
from shardwise._torch.modules import (
    CHECKPOINT_WRAPPED,
    FSDP2_REDUCES_IN_PARAM_DTYPE,
    BatchNorm,
    forget_cached_weights,
    has_forward_hooks,
    inside_checkpoint_helpers,
    sharded_tensor_chunks,
    state_dict_metadata,
)
from shardwise._torch.tensors import (
    TorchDispatchMode,
    become,
    cast_operator,
    chunk_cat,
    copy_each,
    grouped_product,
    has_own_operators,
    has_storage,
    hollow,
    inner_tensors,
    is_sole_owner,
    item_operator,
    restride_hollow,
    rewrapped,
    subclasses_as_plain,
    tree_leaves,
    tree_map_only,
    version,
    view_base,
    written_by,
)
