"""The two ways in which a job is decoded: as a request to the engine, or by `generate`."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from hf_ahsd.config import spread_seed
from hf_ahsd.engine.params import RowInput
from hf_ahsd.engine.request import Request, RequestOutput
from hf_ahsd.executor.abilities import Unsupported
from hf_ahsd.executor.forward.selection import BASE_MODEL, picks_adapters
from hf_ahsd.executor.logprobs import Logprobs, TokenLogprob, listed
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.recount import recount
from hf_ahsd.frontend.call import Call, draw_seed
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.routes.enable import Enabled
from hf_ahsd.frontend.routes.entry import stock_generate
from hf_ahsd.frontend.spec import spec_for
from hf_ahsd.frontend.stopping import Stopping
from hf_ahsd.io.loading.pair import ONE_ANSWER, Pair
from hf_ahsd.server.jobs import Job
from hf_ahsd.server.protocol import ApiError, Json
from hf_ahsd.stats import AHSDStats, Origin
from hf_ahsd.support.devices import execution_device, working_on

#: A model's generation config may bring these. They are the same whatever the prompt is.
_FIXED_PROCESSORS = (
    transformers.SuppressTokensLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
)
#: What each job decides for itself, and so what the model's own config must not.
_NEUTRAL = {"repetition_penalty": 1.0, "use_cache": True, "return_dict_in_generate": False}


class Progress(NamedTuple):
    """What has become of a job since its last report."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    #: For the prompt's tokens after its first. They come once, before any new token.
    prompt_logprobs: Sequence[TokenLogprob] | None = None
    #: The last report has one of these two.
    stats: AHSDStats | None = None
    error: BaseException | None = None
    #: Where each of the tokens came from, if that is known.
    origins: Sequence[Origin] = ()


#: It is called in the thread that decodes.
Report = Callable[[Progress], object]
Abort = Callable[[], None]


class Decoders:
    """Starts each job in the best way that the model allows."""

    def __init__(self, pair: Pair, handle: Enabled) -> None:
        self._engine = EngineDecoder.for_model(pair, handle)
        self._generate = GenerateDecoder(pair, handle)

    def start(self, job: Job, report: Report) -> Abort:
        is_scored = job.sampling.prompt_logprobs and len(job.prompt) > 1
        if not job.sampling.max_new_tokens and not is_scored:
            report(Progress(stats=AHSDStats()))
            return lambda: None
        if self._engine is not None and self._engine.takes(job):
            return self._engine.start(job, report)
        return self._generate.start(job, report)


class EngineDecoder:
    """Sends each job to the engine as a request, for a model that can share passes."""

    def __init__(self, plan: ExecutionPlan, handle: Enabled) -> None:
        assert plan.prompt is not None and handle.shared.slots is not None
        self._driver, self._limit = handle.shared.driver, handle.shared.max_kv_memory
        self._spec, self._speculation = spec_for(plan, handle.shared.slots), plan.speculation
        self._models_processors = plan.prompt.processors
        self._longest_text = model_info(plan.model).exact_length
        names = {*getattr(plan.model, "peft_config", ()), BASE_MODEL}
        #: Those that it can give to single rows. They are tried before any call hooks the model.
        self._adapters = {
            name
            for name in names
            if len(names) > 1 and not plan.compiler and picks_adapters(plan.model, [name])
        }

    @classmethod
    def for_model(cls, pair: Pair, handle: Enabled) -> "EngineDecoder | None":
        """The decoder, or None if preparing a call shows that the model needs `generate`."""
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}
        arguments = {
            **pair.inputs([[0]]),
            **ONE_ANSWER,
            **_NEUTRAL,
            **sampling,
            "max_new_tokens": 1,
        }
        call = Call(pair.model, stock_generate(pair.model), arguments, handle.defaults)
        if call.runs_own_generate:
            return None
        try:
            plan = call.plan(prompt := call.intercept({}, lambda prepared: prepared))
        except Unsupported:
            return None
        is_plain = all(isinstance(each, _FIXED_PROCESSORS) for each in prompt.processors)
        has_criteria = Stopping.sort(prompt.criteria, rows=1).whole_batch
        return (
            cls(plan, handle) if is_plain and not has_criteria and call.shared_slots(plan) else None
        )

    def takes(self, job: Job) -> bool:
        """A longer text has to leave its KV slot."""
        if job.adapter is not None and job.adapter not in self._adapters:
            return False
        return len(job.prompt) + job.sampling.max_new_tokens <= self._longest_text

    def start(self, job: Job, report: Report) -> Abort:
        with working_on(self._spec.device):  # its rows keep tensors there
            request = self._request(job)
        is_first = True

        def deliver(output: RequestOutput) -> None:
            nonlocal is_first
            [row], written = output.request.rows, output.request.columns
            tokens = [token for [token] in output.columns]
            new = (row.logprobs or [])[written - len(tokens) : written]
            scored = None
            if is_first and row.prompt_logprobs is not None and not row.is_unscored:
                scored, is_first = listed(row.prompt_logprobs), False
            stats = row.stats(keep_trace=False) if output.is_last else None
            origins = [each.origin for each in row.trace[written - len(tokens) : written]]
            report(Progress(tokens, listed(new), scored, stats, output.error, origins))

        try:
            self._driver.submit(request, deliver)
        except ValueError as error:
            report(Progress(error=ApiError(400, str(error))))
        return lambda: self._driver.abort(request)

    def _request(self, job: Job) -> Request:
        most, footprint = job.sampling.max_new_tokens, self._spec.footprint
        if footprint is not None and self._limit is not None:
            most = footprint.new_tokens_within(self._limit, [len(job.prompt)], most)
        processors = [*self._models_processors, *job.sampling.processors]
        sampling = dataclasses.replace(job.sampling, max_new_tokens=most, processors=processors)
        config = self._speculation.config
        if job.max_divergence is not None:
            config = dataclasses.replace(config, max_divergence=job.max_divergence)
        speculation = dataclasses.replace(
            self._speculation, config=config, cache_salt=job.cache_salt, prediction=job.prediction
        )
        seed = draw_seed() if job.seed is None else spread_seed(job.seed)
        return Request(
            self._spec, [RowInput(job.prompt, seed, adapter=job.adapter)], sampling, speculation
        )


class GenerateDecoder:
    """Runs jobs through the model's own `generate`, in one thread, since they share no passes."""

    def __init__(self, pair: Pair, handle: Enabled) -> None:
        self._pair, self._handle = pair, handle
        self._thread = ThreadPoolExecutor(1, "hf_ahsd generate")

    def start(self, job: Job, report: Report) -> Abort:
        tap = _Tap(job, report)
        self._thread.submit(self._work, job, tap, report)
        return tap.is_aborted.set

    def _work(self, job: Job, tap: "_Tap", report: Report) -> None:
        try:
            with working_on(execution_device(self._pair.model)):
                stats = AHSDStats() if tap.is_aborted.is_set() else self._generate(job, tap, report)
        except ValueError as error:
            # Before any token, `generate` names an argument that it refuses.
            report(Progress(error=error if tap.has_begun else ApiError(400, str(error))))
        except Exception as error:
            report(Progress(error=error))
        else:
            report(Progress(stats=stats))

    def _generate(self, job: Job, tap: "_Tap", report: Report) -> AHSDStats:
        model, sampling, (first, *others) = self._pair.model, job.sampling, job.prompt
        if sampling.prompt_logprobs and others:
            with self._handle.shared.driver.turn(), _using(model, job.adapter):
                [counted] = recount(model, [first], [others], sampling.top_logprobs)
            report(Progress(prompt_logprobs=counted.logprobs))
        if not sampling.max_new_tokens:
            return AHSDStats()
        arguments = {
            **self._pair.inputs([job.prompt]),
            **_arguments(job),
            "stopping_criteria": [tap],
        }
        arguments["logits_processor"] = [*[tap.record] * sampling.logprobs, *sampling.processors]
        call = Call(
            model, stock_generate(model), arguments, self._handle.defaults, ends_with_memory=True
        )
        return call.execute({})[1]


@contextlib.contextmanager
def _using(model: Any, adapter: str | None) -> Iterator[None]:
    """For passes that are no call of `generate`."""
    if adapter is None:
        yield
    elif adapter == BASE_MODEL:
        with model.disable_adapter():
            yield
    else:
        before = model.active_adapter
        model.set_adapter(adapter, inference_mode=True)
        try:
            yield
        finally:
            model.set_adapter(before, inference_mode=True)


def _arguments(job: Job) -> Json:
    sampling = job.sampling
    arguments: Json = {
        **ONE_ANSWER,
        **_NEUTRAL,
        "max_new_tokens": sampling.max_new_tokens,
        "eos_token_id": sorted(sampling.end_tokens) or None,
        "do_sample": sampling.do_sample,
        "seed": job.seed,
        "max_divergence": job.max_divergence,
        "prediction": job.prediction,
        "cache_salt": job.cache_salt,
    }
    if job.adapter is not None:
        arguments["adapter_names"] = [job.adapter]
    if sampling.do_sample:
        arguments |= {"temperature": sampling.temperature, "top_k": sampling.top_k}
        arguments |= {"top_p": sampling.top_p, "min_p": sampling.min_p or None}
    return arguments


class _Tap:
    """A stopping criterion that reports each token, whichever loop writes it."""

    def __init__(self, job: Job, report: Report) -> None:
        self.is_aborted, self.has_begun = threading.Event(), False
        self._top, self._report = job.sampling.top_logprobs, report
        self._logits: Tensor | None = None

    def record(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """A logits processor, to come first, that keeps the logits of the next token."""
        self._logits = logits.clone()
        return logits

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        self.has_begun, tokens = True, input_ids[0, -1:].tolist()
        runs = [] if self._logits is None else [Logprobs.of(self._logits, tokens, self._top)]
        self._report(Progress(tokens, listed(runs)))
        return input_ids.new_full((1,), self.is_aborted.is_set(), dtype=torch.bool)
