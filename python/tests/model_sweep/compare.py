"""Compares one model type with itself under eager attention."""

import copy
import enum
import functools
import traceback
from collections.abc import Mapping
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from transformers import AttentionInterface

import fmha.transformers  # noqa: F401

from . import cases, configs, models

TOLERANCE = 0.02
"""Of a result's largest difference, over its largest value. Two layers of f16 rounding give about a tenth of it."""


class Verdict(enum.Enum):
    """Of a case, or of a type, which gets the first that applies to it."""

    FAILED = "wrong, or crashed"
    PARTLY = "agrees on some inputs, and fmha refuses the others"
    REFUSED = "refused by fmha"
    REJECTED = "transformers builds it with its own attention only"
    AGREES = "agrees"
    UNUSED = "keeps its own attention, or has none"
    BLIND = "no comparison can tell: attention is lost in the result, or in its rounding"
    EAGER_FAILS = "fails under eager attention, on the inputs tried"
    NOT_BUILT = "cannot be built tiny"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


def compare(kind):
    """Each case's outcome."""
    with torch.no_grad(), models.products_in_f32():
        found = _working_model(kind)
        if isinstance(found, Outcome):
            return {"no padding": found}
        config, stock, inputs = found
        calls = cases.forward_cases(stock, inputs)
        towers = {}
        for tower in filter(lambda name: hasattr(stock, name), ("get_image_features", "get_audio_features")):
            given = _working_inputs(stock, getattr(stock, tower))
            if isinstance(given, Exception):
                towers[tower] = Outcome(Verdict.EAGER_FAILS, _line(given))
            else:
                calls[tower] = lambda model, tower=tower, given=given: getattr(model, tower)(**given)
                if tower == "get_image_features" and hasattr(config, "image_token_id"):
                    calls["text with images"] = lambda model, given=given: cases.prompt_with_images(model, given)
        outcomes = _compare_all(stock, config, calls) | towers
        if generator := models.generator_class(kind):
            config = copy.deepcopy(config)
            if hasattr(config, "is_decoder") and not config.is_encoder_decoder:
                config.is_decoder = True
            try:
                models.require_small(models.outline(generator, config))
                stock = models.build(generator, config)
            except Exception as error:
                return outcomes | {"decode": Outcome(Verdict.NOT_BUILT, _line(error))}
            outcomes |= _compare_all(stock, config, cases.decode_cases(inputs))
        return outcomes


def overall(outcomes):
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    if {Verdict.REFUSED, Verdict.AGREES} <= verdicts:
        verdicts.add(Verdict.PARTLY)
    return next(verdict for verdict in Verdict if verdict in verdicts)


def _working_model(kind):
    failures = []
    for candidate in configs.candidates(kind):
        try:
            config, model_class = candidate(), models.base_class(kind)
            outline = models.outline(model_class, config)
            if models.is_independent(outline) and not models.generator_class(kind):
                return Outcome(Verdict.UNUSED, "by its source")
            if next(cases.guesses(outline), None) is None:
                return Outcome(Verdict.EAGER_FAILS, "it takes no input that the sweep can make")
            # A larger model seldom runs where a small one has not.
            has_run = any(failure.verdict is Verdict.EAGER_FAILS for failure in failures)
            models.require_small(outline, models.MOST_PARAMETERS // (8 if has_run else 1))
            stock = models.build(model_class, config)
        except Exception as error:
            failures.append(Outcome(Verdict.NOT_BUILT, _line(error)))
            continue
        inputs = _working_inputs(stock, stock.forward)
        if not isinstance(inputs, Exception):
            return config, stock, inputs
        failures.append(Outcome(Verdict.EAGER_FAILS, _line(inputs)))
    return min(failures, key=lambda failure: failure.verdict is Verdict.NOT_BUILT)


def _working_inputs(model, function):
    """The first guess that runs, or the first one's error."""
    errors = []
    for inputs in cases.guesses(model, function):
        try:
            _result(lambda _, inputs=inputs: function(**inputs), model)
            return inputs
        except Exception as error:
            errors.append(error.with_traceback(None))
    return errors[0] if errors else LookupError("it takes no input that the sweep can make")


def _compare_all(stock, config, calls):
    try:
        ours = models.twin(stock, config)
    except Exception as error:
        # Some models look the name up in a table of their own classes, where no registered name can be.
        rejected = isinstance(error, KeyError) and error.args == ("fmha",)
        return dict.fromkeys(calls, Outcome(Verdict.REJECTED) if rejected else _failure(error))
    return {name: _compare(call, stock, ours) for name, call in calls.items()}


def _compare(call, stock, ours):
    try:
        expected = _eager_result(call, stock)
    except Exception as error:
        return Outcome(Verdict.EAGER_FAILS, _line(error))
    try:
        with _layers_through(lambda attend, *arguments, **keywords: attend(*arguments, **keywords)) as asked:
            error = _distance(_result(call, ours), expected)
    except NotImplementedError as refusal:
        return Outcome(Verdict.REFUSED, str(refusal)) if str(refusal).startswith("fmha ") else _failure(refusal)
    except Exception as crash:
        return _failure(crash)

    if not error <= TOLERANCE:
        # A model that sorts or quantises can turn one rounding into any difference. One draw may miss a near tie.
        noise = max(_distance(_eager_result(call, stock, _rounded_otherwise(seed)), expected) for seed in range(2, 10))
        if error <= 3 * noise:
            return Outcome(Verdict.BLIND, f"off by {error:.2g}, and eager by {noise:.2g} if it rounds otherwise")
        return Outcome(Verdict.FAILED, f"off by {error:.2g}")
    if "fmha" not in asked:
        return Outcome(Verdict.UNUSED)
    if _distance(_eager_result(call, stock, lambda out: out.flip(-1)), expected) <= 2 * TOLERANCE:
        return Outcome(Verdict.BLIND, "wrong attention would agree too")
    return Outcome(Verdict.AGREES, f"off by {error:.1g}")


def _eager_result(call, stock, change=lambda out: out):
    """The model's own attention function runs in f32, since its f16 scores are far coarser than fmha's."""

    def in_f32(attend, module, query, key, value, attention_mask, **keywords):
        mask = attention_mask.float() if _is_additive(attention_mask) else attention_mask
        out, weights = attend(module, query.float(), key.float(), value.float(), mask, **keywords)
        return change(_zero_where_blind(out, mask)).to(value.dtype), weights

    with _layers_through(in_f32):
        return _result(call, stock)


def _rounded_otherwise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda out: out * (1 + 2**-11 * torch.randn(out.shape, generator=generator).to(out.device))


@contextmanager
def _layers_through(wrapper):
    """Gives `wrapper` each layer's attention function and arguments. Yields the implementations that layers ask for."""
    asked, find = set(), AttentionInterface.get_interface

    def find_wrapped(interface, name, default):
        asked.add(name)
        return functools.partial(wrapper, find(interface, name, default))

    with mock.patch.object(AttentionInterface, "get_interface", find_wrapped):
        yield asked


def _is_additive(mask):
    return mask is not None and mask.dim() == 4 and mask.is_floating_point()


def _zero_where_blind(out, mask):
    """A query that sees no key has no right result. fmha's is 0, and eager's depends on how hidden scores round."""
    if not _is_additive(mask):
        return out
    return out.masked_fill((mask <= torch.finfo(torch.float16).min).all(-1).transpose(1, 2)[..., None], 0)


def _result(call, model):
    torch.manual_seed(0)
    tensors = _tensors(call(model))
    if not tensors or any(tensor.isnan().any() for tensor in tensors):
        raise ArithmeticError("the result has NaN, or no numbers")
    return tensors


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value.float()] if value.is_floating_point() and value.numel() else []
    if isinstance(value, Mapping):
        # Some models return their weights unasked, which only eager attention has.
        value = [it for name, it in value.items() if "attentions" not in name]
    return [tensor for it in value for tensor in _tensors(it)] if isinstance(value, list | tuple) else []


def _distance(results, expected):
    distances = [0.0]
    for result, reference in zip(results, expected, strict=True):
        if result.shape != reference.shape:
            return torch.inf
        # Logits that a model rules out are no measure of the others.
        scale = reference.where(reference.abs() < 6e4, 0).abs().max().clamp(min=1e-6)
        distances.append(float((result - reference).where(result != reference, 0).abs().max() / scale))
    return max(distances)


def _line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _failure(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return Outcome(Verdict.FAILED, f"{_line(error)} ({place.filename.rpartition('/')[2]}:{place.lineno})")
