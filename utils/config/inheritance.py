"""What a checkpoint passes on to a later launch, and what it forbids. Each flag's Rule is in flags.py."""

import enum
from argparse import Namespace
from typing import Any

from ..errors import Refusal
from .checks import OF_FILES
from .code import CODE, flags_for_code, give_again, is_code, is_same_code, objects_in
from .flags import DATA, FLAGS, LAYOUT, ONE_LAUNCH, SHAPE, STRETCH_END, STRETCHED, TUNABLE, Rule, names, ruled_by
from .options import Args, Options, defaults, only_uses_model, recorded, refuse
from .stretches import in_force, without

VIA_EXPORT = "To start from the tuned model as a whole, --export it, and give that folder as --base_model."


class Use(enum.Enum):
    """What a launch does with a checkpoint."""

    RESUME = "the whole state goes on"
    NEXT_STRETCH = "the same launch goes on, with the next of its --earlier_options"
    NEW_RUN = "--init_from trains on from the weights"
    MODEL = "--eval, --generate or --export use the weights"
    SHAPE = "they use the weights of --load_state_fn, with the options that are given now"


def with_present_flags(saved: Options) -> Options:
    """A checkpoint or an export, with a default for each flag that was added since, and without any that was removed.

    Users add flags to flags.py, and delete them again.
    """
    recordable = {name: value for name, value in defaults().items() if name not in ONE_LAUNCH}
    saved = dict(saved)
    for key in ("options", "resolved"):
        earlier = saved[key].get("earlier_options") or []
        removed = {name for stretch in earlier for name in stretch} - {*STRETCH_END, *STRETCHED}
        saved[key] = recordable | saved[key] | {"earlier_options": without(earlier, removed) or None}
    return saved


def saved_options(saved: Options, source: object, **code: Any) -> Namespace:
    """The options to build a saved state with, from Python. `code` has the caller's values for those that will run."""
    o = Namespace(**defaults() | saved["resolved"], objects=objects_in(code))
    for name, value in code.items():
        if is_code(getattr(o, name)):
            if not is_code(value):
                raise Refusal(f"{source} needs Python code. If you trust it, pass {name}={getattr(o, name)!r}.")
            setattr(o, name, FLAGS[name].kind(value))
    return o


def code_to_run(given: Options) -> tuple[str, ...]:
    """The options whose code a launch calls. A trained model is used without its optimizer and schedule."""
    if given.get("eval"):
        return "model", "data"
    return ("model",) if only_uses_model(Args(**given)) else CODE


def check_code_is_named(saved: Options, use: Use | None, given: Options, source: object) -> None:
    """Refuse unless the launch names, or replaces, all the code that it would take from `saved`."""
    named = {name for name in CODE if given.get(name) not in (None, FLAGS[name].default)}
    if any(given.get(name) for name in DATA):
        named.add("data")
    if not is_code(given.get("scheduler")):  # or a replay would need one that no flag names any more
        named.discard("scheduler")
    needed = ("model",) if use is Use.NEW_RUN else code_to_run(given)
    for key in ("options", "resolved"):
        if flags := flags_for_code(saved.get(key, {}), [name for name in needed if name not in named]):
            raise Refusal(give_again(flags, source))


def inherited(saved: Options, use: Use, given: Options, source: object) -> Options:
    """The saved options that take the place of the defaults. Messages call `saved` the `source`."""
    if saved["resolved"]["adapter"] and "adapter" in given and given["adapter"] is None:
        raise Refusal(f"--adapter cannot be taken off {source}. {VIA_EXPORT}")
    options = {name: value for name, value in saved["options"].items() if name in FLAGS}
    if use is Use.RESUME:
        return options
    if "step" in saved:  # as they were when the weights were trained
        options = in_force(options, saved["step"] - 1)
    if use is Use.SHAPE:
        return {name: options[name] for name in SHAPE}
    if use is Use.NEW_RUN:
        return {name: options[name] for name in ruled_by(Rule.MODEL | Rule.SHAPE)}

    # Use.MODEL keeps the options of training, except those of its device and logging, and its caps on evaluation
    # and sampling. If other data is given, the options that described the training data are dropped too.
    left_out = [*names("Device"), "init_from", "earlier_options", "max_eval_steps", "max_new_tokens"]
    left_out += names("Weights & Biases")
    left_out.remove("onednn")  # so that --eval gives the run's own score, to the last digit
    has_trained_source = bool(options["mix"]) and not sources_of(given).isdisjoint(options["mix"])
    names_data = any(name in given for name in DATA)
    is_same_task = is_same_code(options["data"], _recorded(given, "data")["data"])
    if names_data and not (names_same_data(given, options) or has_trained_source or is_same_task):
        left_out += [*OF_FILES, "reader_version", "val_set_size", "shuffle", "max_epoch_batches", "eval_rows"]
    if is_code(options["data"]):  # a task is never inherited, and its arguments only by one of its name
        left_out += ["data"] if is_same_task else ["data", "data_args"]
    if options["eval_rows"] == 0:  # a score must not depend on the batch that the model was trained with
        left_out += ["eval_rows"]
    if "batch_size" in given:
        left_out += ["micro_batch_size", "eval_batch_size"]
    options |= {name: saved["resolved"][name] for name in ("batch_size", "reader_version")}
    options["gradient_accumulation_steps"] = None
    return {name: value for name, value in options.items() if name not in left_out}


def derived_then(saved: Options, resuming: bool, o: Namespace, source: object) -> Options:
    """The values that were derived or tuned for `saved`, for the options that `o` leaves open. Refuses a change."""
    given = {name: value for name, value in vars(o).items() if value is not None}
    was = saved["resolved"]
    frozen = (*SHAPE, *LAYOUT) if resuming else SHAPE
    # A peft adapter's config may spell the same target layers in many ways, so those are not compared.
    checked = ("lora_r", "lora_alpha") if saved.get("is_adapter") else frozen
    # model_args are inherited key by key. Only the model knows which of them its weights depend on. So outside a
    # resume any may change, and a mismatch shows when the weights are loaded.
    model_args = ((was["model_args"] or {}) | (given.get("model_args") or {})) or None
    _refuse_changes(saved, checked, given | {"model_args": model_args if resuming else None}, source)

    derived = {name: was[name] for name in frozen if name not in given} | {"model_args": model_args}
    if "base_model" not in given:
        derived["base_model"] = saved["options"]["base_model"]
    if was["base_model"] and given.get("model_revision") in (None, saved["options"]["model_revision"]):
        derived["model_revision"] = was["model_revision"]  # the commit that its branch was at then
    same_chats = names_same_data(given, saved["options"]) and given.get("dataset") == saved["options"]["dataset"]
    if same_chats and (resuming or o.eval):
        derived["datasets"] = was["datasets"]  # hub data sets stay at their commits
    return derived | _tuned(saved, given) if resuming else derived


def _tuned(saved: Options, given: Options) -> Options:
    """The choices that a resume must not make anew, because the bits depend on them."""
    was = saved["resolved"]
    tuned = {name: was[name] for name in TUNABLE if given.get(name) == "auto"}
    if "threads" not in given and not was["portable"]:
        tuned["threads"] = was["threads"]
    steps = given.get("gradient_accumulation_steps")
    if steps in (None, "auto", saved["options"]["gradient_accumulation_steps"]):
        tuned["gradient_accumulation_steps"] = None  # derived anew: the number of workers may have changed
        if "micro_batch_size" not in given:
            tuned["micro_batch_size"] = was["micro_batch_size"]
    return tuned


def _refuse_changes(saved: Options, frozen: tuple[str, ...], given: Options, source: object) -> None:
    """Refuse the `given` values of `frozen` options that differ from the saved ones."""
    was = saved["resolved"]
    now = _recorded(given, *frozen, "bpe", "base_model", "adaptive")
    now = {name: value for name, value in now.items() if name in given and value not in (None, "auto")}
    if now.get("bpe"):
        now["tokenizer"] = "bpe"
    if is_code(was["model"]) and is_code(now.get("model")):
        del now["model"]  # a file may move. Whether the weights fit its model shows when they are loaded.
    if is_same_code(was["optim"], now.get("optim")):
        del now["optim"]

    changed = [name for name in frozen if name in now and now[name] not in (was[name], saved["options"][name])]
    changed += [name for name in ("base_model", "adaptive") if now.get(name) and not was[name]]
    remedy = "leave it out of the flags and --config"
    if set(changed) <= set(LAYOUT):
        remedy += ", or start a new run in another --logdir"
        remedy += ", which may take these weights with --init_from" if "model" in saved else ""
    if was["base_model"] and "adapter" in changed:
        remedy += f". {VIA_EXPORT}"
    changes = {n: f"{FLAGS[n].spelt(was[n])} → {FLAGS[n].spelt(now[n])}" for n in changed}
    refuse([f"--{n} cannot change ({change}): {source} is tied to it; {remedy}" for n, change in changes.items()])


def sources_of(options: Options) -> set[str]:
    """The paths that name the training data."""
    now = _recorded(options, *DATA)
    paths = {now["data"]} - {None}
    paths.update(now["mix"] or ())
    paths.update(entry["path"] for entry in now["datasets"] or ())
    return paths


def names_same_data(options: Options, saved: Options) -> bool:
    now = _recorded(options, *DATA)
    same_sources = set(now["mix"] or ()) == set(saved.get("mix") or ())
    return same_sources and now["data"] == saved["data"] and now["datasets"] == saved["datasets"]


def _recorded(options: Options, *names: str) -> Options:
    """These options as recorded, and the others at their defaults."""
    return recorded(Namespace(**{name: options[name] for name in names if name in options}))
