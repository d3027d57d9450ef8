from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    BOOL: _ClassVar[DType]
    UINT8: _ClassVar[DType]
    INT32: _ClassVar[DType]
    INT64: _ClassVar[DType]
    FLOAT32: _ClassVar[DType]
    FLOAT64: _ClassVar[DType]

class Ending(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPEN: _ClassVar[Ending]
    TERMINATED: _ClassVar[Ending]
    TRUNCATED: _ClassVar[Ending]

class Intake(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TAKEN: _ClassVar[Intake]
    CROWDED: _ClassVar[Intake]
    FULL: _ClassVar[Intake]
    FINISHED: _ClassVar[Intake]
DTYPE_UNSPECIFIED: DType
BOOL: DType
UINT8: DType
INT32: DType
INT64: DType
FLOAT32: DType
FLOAT64: DType
OPEN: Ending
TERMINATED: Ending
TRUNCATED: Ending
TAKEN: Intake
CROWDED: Intake
FULL: Intake
FINISHED: Intake

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("protocol", "policy", "observation_space", "action_space", "acts_locally", "run", "distributions", "layer_kinds", "has_rule", "rewards_only")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_SPACE_FIELD_NUMBER: _ClassVar[int]
    ACTION_SPACE_FIELD_NUMBER: _ClassVar[int]
    ACTS_LOCALLY_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    LAYER_KINDS_FIELD_NUMBER: _ClassVar[int]
    HAS_RULE_FIELD_NUMBER: _ClassVar[int]
    REWARDS_ONLY_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    policy: str
    observation_space: str
    action_space: str
    acts_locally: bool
    run: str
    distributions: _containers.RepeatedScalarFieldContainer[str]
    layer_kinds: _containers.RepeatedScalarFieldContainer[str]
    has_rule: bool
    rewards_only: bool
    def __init__(self, protocol: _Optional[int] = ..., policy: _Optional[str] = ..., observation_space: _Optional[str] = ..., action_space: _Optional[str] = ..., acts_locally: bool = ..., run: _Optional[str] = ..., distributions: _Optional[_Iterable[str]] = ..., layer_kinds: _Optional[_Iterable[str]] = ..., has_rule: bool = ..., rewards_only: bool = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("server", "policy", "blueprint", "terms", "weights", "graph", "canary", "run", "from_scratch", "noise_exponent")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    BLUEPRINT_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    FROM_SCRATCH_FIELD_NUMBER: _ClassVar[int]
    NOISE_EXPONENT_FIELD_NUMBER: _ClassVar[int]
    server: str
    policy: str
    blueprint: str
    terms: Terms
    weights: Weights
    graph: bytes
    canary: Canary
    run: str
    from_scratch: bool
    noise_exponent: float
    def __init__(self, server: _Optional[str] = ..., policy: _Optional[str] = ..., blueprint: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., graph: _Optional[bytes] = ..., canary: _Optional[_Union[Canary, _Mapping]] = ..., run: _Optional[str] = ..., from_scratch: bool = ..., noise_exponent: _Optional[float] = ...) -> None: ...

class Canary(_message.Message):
    __slots__ = ("share", "trial", "block_steps", "candidate", "latest", "weights", "rule_is_release", "rule_share", "candidate_share", "reference")
    SHARE_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    BLOCK_STEPS_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    RULE_IS_RELEASE_FIELD_NUMBER: _ClassVar[int]
    RULE_SHARE_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_SHARE_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    share: float
    trial: int
    block_steps: int
    candidate: int
    latest: int
    weights: _containers.RepeatedCompositeFieldContainer[Weights]
    rule_is_release: bool
    rule_share: float
    candidate_share: float
    reference: int
    def __init__(self, share: _Optional[float] = ..., trial: _Optional[int] = ..., block_steps: _Optional[int] = ..., candidate: _Optional[int] = ..., latest: _Optional[int] = ..., weights: _Optional[_Iterable[_Union[Weights, _Mapping]]] = ..., rule_is_release: bool = ..., rule_share: _Optional[float] = ..., candidate_share: _Optional[float] = ..., reference: _Optional[int] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("fragment_len", "longest_fragment", "whole_episodes", "reward_window", "max_message_bytes", "default_reward", "reward_wait", "guardrails")
    FRAGMENT_LEN_FIELD_NUMBER: _ClassVar[int]
    LONGEST_FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    WHOLE_EPISODES_FIELD_NUMBER: _ClassVar[int]
    REWARD_WINDOW_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_REWARD_FIELD_NUMBER: _ClassVar[int]
    REWARD_WAIT_FIELD_NUMBER: _ClassVar[int]
    GUARDRAILS_FIELD_NUMBER: _ClassVar[int]
    fragment_len: int
    longest_fragment: int
    whole_episodes: bool
    reward_window: int
    max_message_bytes: int
    default_reward: float
    reward_wait: float
    guardrails: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, fragment_len: _Optional[int] = ..., longest_fragment: _Optional[int] = ..., whole_episodes: bool = ..., reward_window: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., default_reward: _Optional[float] = ..., reward_wait: _Optional[float] = ..., guardrails: _Optional[_Iterable[str]] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("version", "parameters", "shift", "scale", "limit", "noise_exponent")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    NOISE_EXPONENT_FIELD_NUMBER: _ClassVar[int]
    version: int
    parameters: Tensor
    shift: Tensor
    scale: Tensor
    limit: Tensor
    noise_exponent: float
    def __init__(self, version: _Optional[int] = ..., parameters: _Optional[_Union[Tensor, _Mapping]] = ..., shift: _Optional[_Union[Tensor, _Mapping]] = ..., scale: _Optional[_Union[Tensor, _Mapping]] = ..., limit: _Optional[_Union[Tensor, _Mapping]] = ..., noise_exponent: _Optional[float] = ...) -> None: ...

class Caller(_message.Message):
    __slots__ = ("server", "policy", "client", "sequence")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    server: str
    policy: str
    client: str
    sequence: int
    def __init__(self, server: _Optional[str] = ..., policy: _Optional[str] = ..., client: _Optional[str] = ..., sequence: _Optional[int] = ...) -> None: ...

class Inputs(_message.Message):
    __slots__ = ("features", "pixels", "memory")
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    features: Tensor
    pixels: Tensor
    memory: Tensor
    def __init__(self, features: _Optional[_Union[Tensor, _Mapping]] = ..., pixels: _Optional[_Union[Tensor, _Mapping]] = ..., memory: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Fragments(_message.Message):
    __slots__ = ("inputs", "masks", "actions", "log_probs", "rewards", "versions", "lengths", "endings", "episodes", "first_steps", "returns", "finals", "final_masks")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEPS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    FINALS_FIELD_NUMBER: _ClassVar[int]
    FINAL_MASKS_FIELD_NUMBER: _ClassVar[int]
    inputs: Inputs
    masks: Tensor
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    versions: Tensor
    lengths: Tensor
    endings: Tensor
    episodes: Tensor
    first_steps: Tensor
    returns: Tensor
    finals: Inputs
    final_masks: Tensor
    def __init__(self, inputs: _Optional[_Union[Inputs, _Mapping]] = ..., masks: _Optional[_Union[Tensor, _Mapping]] = ..., actions: _Optional[_Union[Tensor, _Mapping]] = ..., log_probs: _Optional[_Union[Tensor, _Mapping]] = ..., rewards: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Union[Tensor, _Mapping]] = ..., lengths: _Optional[_Union[Tensor, _Mapping]] = ..., endings: _Optional[_Union[Tensor, _Mapping]] = ..., episodes: _Optional[_Union[Tensor, _Mapping]] = ..., first_steps: _Optional[_Union[Tensor, _Mapping]] = ..., returns: _Optional[_Union[Tensor, _Mapping]] = ..., finals: _Optional[_Union[Inputs, _Mapping]] = ..., final_masks: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Decisions(_message.Message):
    __slots__ = ("ids", "ages", "inputs", "masks", "actions", "log_probs", "sides", "versions", "probabilities", "chances", "shares", "side_versions")
    IDS_FIELD_NUMBER: _ClassVar[int]
    AGES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    SIDES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    CHANCES_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SIDE_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    ages: Tensor
    inputs: Inputs
    masks: Tensor
    actions: Tensor
    log_probs: Tensor
    sides: Tensor
    versions: Tensor
    probabilities: Tensor
    chances: Tensor
    shares: Tensor
    side_versions: Tensor
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., ages: _Optional[_Union[Tensor, _Mapping]] = ..., inputs: _Optional[_Union[Inputs, _Mapping]] = ..., masks: _Optional[_Union[Tensor, _Mapping]] = ..., actions: _Optional[_Union[Tensor, _Mapping]] = ..., log_probs: _Optional[_Union[Tensor, _Mapping]] = ..., sides: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Union[Tensor, _Mapping]] = ..., probabilities: _Optional[_Union[Tensor, _Mapping]] = ..., chances: _Optional[_Union[Tensor, _Mapping]] = ..., shares: _Optional[_Union[Tensor, _Mapping]] = ..., side_versions: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class DecisionReward(_message.Message):
    __slots__ = ("id", "value", "metrics", "age")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    id: str
    value: float
    metrics: _containers.ScalarMap[str, float]
    age: float
    def __init__(self, id: _Optional[str] = ..., value: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., age: _Optional[float] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("caller", "version", "fragments", "held", "decisions", "rewards", "unsent_age", "knows_rules")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    UNSENT_AGE_FIELD_NUMBER: _ClassVar[int]
    KNOWS_RULES_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    version: int
    fragments: Fragments
    held: _containers.RepeatedScalarFieldContainer[int]
    decisions: Decisions
    rewards: _containers.RepeatedCompositeFieldContainer[DecisionReward]
    unsent_age: float
    knows_rules: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., version: _Optional[int] = ..., fragments: _Optional[_Union[Fragments, _Mapping]] = ..., held: _Optional[_Iterable[int]] = ..., decisions: _Optional[_Union[Decisions, _Mapping]] = ..., rewards: _Optional[_Iterable[_Union[DecisionReward, _Mapping]]] = ..., unsent_age: _Optional[float] = ..., knows_rules: bool = ...) -> None: ...

class ExchangeReply(_message.Message):
    __slots__ = ("intake", "weights", "too_old", "canary", "unlearned")
    INTAKE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TOO_OLD_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    UNLEARNED_FIELD_NUMBER: _ClassVar[int]
    intake: Intake
    weights: Weights
    too_old: int
    canary: Canary
    unlearned: int
    def __init__(self, intake: _Optional[_Union[Intake, str]] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., too_old: _Optional[int] = ..., canary: _Optional[_Union[Canary, _Mapping]] = ..., unlearned: _Optional[int] = ...) -> None: ...

class BlockScore(_message.Message):
    __slots__ = ("candidate", "total", "age", "rule")
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    candidate: bool
    total: float
    age: float
    rule: bool
    def __init__(self, candidate: bool = ..., total: _Optional[float] = ..., age: _Optional[float] = ..., rule: bool = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("caller", "trial", "scores", "open_age", "plays_rule")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    OPEN_AGE_FIELD_NUMBER: _ClassVar[int]
    PLAYS_RULE_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    trial: int
    scores: _containers.RepeatedCompositeFieldContainer[BlockScore]
    open_age: float
    plays_rule: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., trial: _Optional[int] = ..., scores: _Optional[_Iterable[_Union[BlockScore, _Mapping]]] = ..., open_age: _Optional[float] = ..., plays_rule: bool = ...) -> None: ...

class ScoreReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Reward(_message.Message):
    __slots__ = ("value", "step")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    value: float
    step: int
    def __init__(self, value: _Optional[float] = ..., step: _Optional[int] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("episode", "step", "rewards", "observation", "mask", "ending")
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    episode: int
    step: int
    rewards: _containers.RepeatedCompositeFieldContainer[Reward]
    observation: _containers.RepeatedCompositeFieldContainer[Tensor]
    mask: Tensor
    ending: Ending
    def __init__(self, episode: _Optional[int] = ..., step: _Optional[int] = ..., rewards: _Optional[_Iterable[_Union[Reward, _Mapping]]] = ..., observation: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., mask: _Optional[_Union[Tensor, _Mapping]] = ..., ending: _Optional[_Union[Ending, str]] = ...) -> None: ...

class ActRequest(_message.Message):
    __slots__ = ("caller", "turns", "frozen")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    frozen: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., frozen: bool = ...) -> None: ...

class Action(_message.Message):
    __slots__ = ("leaves", "canary")
    LEAVES_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    leaves: _containers.RepeatedCompositeFieldContainer[Tensor]
    canary: bool
    def __init__(self, leaves: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., canary: bool = ...) -> None: ...

class ActReply(_message.Message):
    __slots__ = ("actions", "version", "intake")
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INTAKE_FIELD_NUMBER: _ClassVar[int]
    actions: _containers.RepeatedCompositeFieldContainer[Action]
    version: int
    intake: Intake
    def __init__(self, actions: _Optional[_Iterable[_Union[Action, _Mapping]]] = ..., version: _Optional[int] = ..., intake: _Optional[_Union[Intake, str]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("state", "agents", "policies")
    STATE_FIELD_NUMBER: _ClassVar[int]
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    state: str
    agents: int
    policies: _containers.RepeatedCompositeFieldContainer[PolicyStatus]
    def __init__(self, state: _Optional[str] = ..., agents: _Optional[int] = ..., policies: _Optional[_Iterable[_Union[PolicyStatus, _Mapping]]] = ...) -> None: ...

class PolicyStatus(_message.Message):
    __slots__ = ("policy", "released", "latest", "canary", "received", "learned", "queued", "dropped", "lag", "seconds_since_update", "sides", "history", "decisions", "paused", "held", "reference", "gain", "trial", "guardrails", "drift", "reward_fall", "promotable", "release_counts")
    class DroppedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ReleaseCountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    POLICY_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    LEARNED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    SIDES_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    GUARDRAILS_FIELD_NUMBER: _ClassVar[int]
    DRIFT_FIELD_NUMBER: _ClassVar[int]
    REWARD_FALL_FIELD_NUMBER: _ClassVar[int]
    PROMOTABLE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    policy: str
    released: int
    latest: int
    canary: float
    received: int
    learned: int
    queued: int
    dropped: _containers.ScalarMap[str, int]
    lag: float
    seconds_since_update: float
    sides: _containers.RepeatedCompositeFieldContainer[SideStatus]
    history: _containers.RepeatedCompositeFieldContainer[ReleaseEvent]
    decisions: DecisionCounts
    paused: bool
    held: bool
    reference: str
    gain: Gain
    trial: TrialStatus
    guardrails: _containers.RepeatedCompositeFieldContainer[GuardrailStatus]
    drift: _containers.RepeatedCompositeFieldContainer[FeatureDrift]
    reward_fall: RewardFall
    promotable: _containers.RepeatedScalarFieldContainer[int]
    release_counts: _containers.ScalarMap[str, int]
    def __init__(self, policy: _Optional[str] = ..., released: _Optional[int] = ..., latest: _Optional[int] = ..., canary: _Optional[float] = ..., received: _Optional[int] = ..., learned: _Optional[int] = ..., queued: _Optional[int] = ..., dropped: _Optional[_Mapping[str, int]] = ..., lag: _Optional[float] = ..., seconds_since_update: _Optional[float] = ..., sides: _Optional[_Iterable[_Union[SideStatus, _Mapping]]] = ..., history: _Optional[_Iterable[_Union[ReleaseEvent, _Mapping]]] = ..., decisions: _Optional[_Union[DecisionCounts, _Mapping]] = ..., paused: bool = ..., held: bool = ..., reference: _Optional[str] = ..., gain: _Optional[_Union[Gain, _Mapping]] = ..., trial: _Optional[_Union[TrialStatus, _Mapping]] = ..., guardrails: _Optional[_Iterable[_Union[GuardrailStatus, _Mapping]]] = ..., drift: _Optional[_Iterable[_Union[FeatureDrift, _Mapping]]] = ..., reward_fall: _Optional[_Union[RewardFall, _Mapping]] = ..., promotable: _Optional[_Iterable[int]] = ..., release_counts: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Interval(_message.Message):
    __slots__ = ("mean", "low", "high")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    mean: float
    low: float
    high: float
    def __init__(self, mean: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Gain(_message.Message):
    __slots__ = ("gain", "reference_mean", "count")
    GAIN_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_MEAN_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    gain: Interval
    reference_mean: float
    count: int
    def __init__(self, gain: _Optional[_Union[Interval, _Mapping]] = ..., reference_mean: _Optional[float] = ..., count: _Optional[int] = ...) -> None: ...

class TrialStatus(_message.Message):
    __slots__ = ("candidate", "against", "gain", "progress", "waits_for")
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    AGAINST_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    WAITS_FOR_FIELD_NUMBER: _ClassVar[int]
    candidate: int
    against: int
    gain: Gain
    progress: float
    waits_for: str
    def __init__(self, candidate: _Optional[int] = ..., against: _Optional[int] = ..., gain: _Optional[_Union[Gain, _Mapping]] = ..., progress: _Optional[float] = ..., waits_for: _Optional[str] = ...) -> None: ...

class GuardrailStatus(_message.Message):
    __slots__ = ("name", "margin", "reference_mean", "traffic", "candidate", "state", "canary_shrunk")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_MEAN_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CANARY_SHRUNK_FIELD_NUMBER: _ClassVar[int]
    name: str
    margin: float
    reference_mean: float
    traffic: Interval
    candidate: Interval
    state: str
    canary_shrunk: bool
    def __init__(self, name: _Optional[str] = ..., margin: _Optional[float] = ..., reference_mean: _Optional[float] = ..., traffic: _Optional[_Union[Interval, _Mapping]] = ..., candidate: _Optional[_Union[Interval, _Mapping]] = ..., state: _Optional[str] = ..., canary_shrunk: bool = ...) -> None: ...

class FeatureDrift(_message.Message):
    __slots__ = ("feature", "trained_low", "trained_high", "share_outside", "median")
    FEATURE_FIELD_NUMBER: _ClassVar[int]
    TRAINED_LOW_FIELD_NUMBER: _ClassVar[int]
    TRAINED_HIGH_FIELD_NUMBER: _ClassVar[int]
    SHARE_OUTSIDE_FIELD_NUMBER: _ClassVar[int]
    MEDIAN_FIELD_NUMBER: _ClassVar[int]
    feature: str
    trained_low: float
    trained_high: float
    share_outside: float
    median: float
    def __init__(self, feature: _Optional[str] = ..., trained_low: _Optional[float] = ..., trained_high: _Optional[float] = ..., share_outside: _Optional[float] = ..., median: _Optional[float] = ...) -> None: ...

class RewardFall(_message.Message):
    __slots__ = ("before", "now")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    before: float
    now: float
    def __init__(self, before: _Optional[float] = ..., now: _Optional[float] = ...) -> None: ...

class DecisionCounts(_message.Message):
    __slots__ = ("made", "waiting", "rewarded", "defaulted", "conflicting", "repeated", "late_rewards", "repeated_rewards", "unmatched_rewards", "incomplete_rewards")
    MADE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    REWARDED_FIELD_NUMBER: _ClassVar[int]
    DEFAULTED_FIELD_NUMBER: _ClassVar[int]
    CONFLICTING_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    LATE_REWARDS_FIELD_NUMBER: _ClassVar[int]
    REPEATED_REWARDS_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_REWARDS_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_REWARDS_FIELD_NUMBER: _ClassVar[int]
    made: int
    waiting: int
    rewarded: int
    defaulted: int
    conflicting: int
    repeated: int
    late_rewards: int
    repeated_rewards: int
    unmatched_rewards: int
    incomplete_rewards: int
    def __init__(self, made: _Optional[int] = ..., waiting: _Optional[int] = ..., rewarded: _Optional[int] = ..., defaulted: _Optional[int] = ..., conflicting: _Optional[int] = ..., repeated: _Optional[int] = ..., late_rewards: _Optional[int] = ..., repeated_rewards: _Optional[int] = ..., unmatched_rewards: _Optional[int] = ..., incomplete_rewards: _Optional[int] = ...) -> None: ...

class SideStatus(_message.Message):
    __slots__ = ("side", "version", "mean_return", "reward_per_step", "share", "decisions", "reward")
    SIDE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MEAN_RETURN_FIELD_NUMBER: _ClassVar[int]
    REWARD_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    side: str
    version: int
    mean_return: float
    reward_per_step: float
    share: float
    decisions: int
    reward: Interval
    def __init__(self, side: _Optional[str] = ..., version: _Optional[int] = ..., mean_return: _Optional[float] = ..., reward_per_step: _Optional[float] = ..., share: _Optional[float] = ..., decisions: _Optional[int] = ..., reward: _Optional[_Union[Interval, _Mapping]] = ...) -> None: ...

class ReleaseEvent(_message.Message):
    __slots__ = ("time", "text")
    TIME_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    time: str
    text: str
    def __init__(self, time: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("policy", "version")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ("before", "after")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    before: int
    after: int
    def __init__(self, before: _Optional[int] = ..., after: _Optional[int] = ...) -> None: ...
