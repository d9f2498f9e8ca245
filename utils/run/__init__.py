"""All that train.py needs around the algorithm: its origin and options, its folder, workers, evaluation and logs."""

from ..randomness import keyed, seed
from .checkpoint import snapshot
from .claim import claimed
from .console import make_logger
from .ema import update_average
from .evaluation import evaluate_at_end, evaluate_on_schedule
from .folder import Events, Folder
from .gradients import Reducer
from .health import Health
from .metrics import Record
from .options import choose_device, options_change, parse_args, progress, resolve_options
from .origin import Origin, find_origin
from .process import caller_left_alone, exit_code, join_workers, make_reducer
from .start import check_and_report, fit_to_data, load_data, set_up_device, take_weights, tune
from .state import (
    About,
    Keeper,
    forget_what_options_outdate,
    gather_generators,
    gather_mems,
    own_generators,
    read_state,
    scatter_mems,
    set_generators,
    write_state,
)
from .undo import eval_weights
from .watch import check_still_set_up, judge_step, stop_after_too_many_spikes, stop_if_loss_is_too_high
from .workers import Workers
