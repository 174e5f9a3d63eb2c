"""The twin and the victim of this process. Runs that differ only in their attack share them, and their checks."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import cast

from audit.attacks.base import AttackContext
from audit.config.settings import ATTACK_SETTINGS, TASK_SETTINGS
from audit.errors import InputError
from audit.log import get_logger
from audit.pipeline.checks.before import prober_for, quick_checks
from audit.pipeline.checks.guard import stated_guard
from audit.pipeline.checks.probes import Prober
from audit.pipeline.inputs import served_name
from audit.pipeline.jobs import Preflight
from audit.pipeline.library_victim import LibraryVictim
from audit.pipeline.plan import Plan
from audit.pipeline.recording import CleanReplies
from audit.results.records import VictimIdentity
from audit.results.summary import describe_victim
from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin
from audit.twins.factory import load_twin
from audit.twins.loading.placement import (
    BYTES,
    Placement,
    check_fits,
    free_bytes,
    pick_placement,
    release_memory,
    twin_bytes,
)
from audit.victims.base import Victim
from audit.victims.connections import Connections, connect
from audit.victims.embedded import EmbeddedVictim
from audit.victims.local_triton.process import serve_repository
from audit.victims.processed import accept_frames
from exporters.export import fitting_export, why_no_export
from exporters.guarded import with_guard

log = get_logger(__name__)
_ROUNDING_CAN_FAIL = {"agreement", "gradient"}


@dataclass(frozen=True)
class CheckedTwin:
    """A twin that is set up for a task, and has been checked against the victim."""

    context: AttackContext
    prober: Prober
    preflight: Preflight


class Models:
    """Holds one victim and one twin at a time. Each is opened when a plan first needs it."""

    def __init__(self, connections: Connections, say: Callable[[str], None], keep_clean_replies: bool = False) -> None:
        self.clean_replies = CleanReplies(keep_clean_replies)
        self._connections, self._say, self._stack = connections, say, ExitStack()
        self._model_key = self._task_key = ""
        self._victim: Victim | None = None
        self._twin: tuple[object, Twin] | None = None
        self._checked: tuple[bool, CheckedTwin] | None = None

    def victim(self, plan: Plan) -> Victim:
        """The plan's victim, prepared for its task."""
        model_key = plan.settings.model_dump_json(exclude=ATTACK_SETTINGS | TASK_SETTINGS) + str(plan.guard)
        if self._victim is None or model_key != self._model_key:
            self.close()
            self._victim, self._model_key = self._open_victim(plan), model_key
            log.debug("The victim is %s.", describe_victim(self._victim.identity))
        if (task_key := plan.settings.model_dump_json(exclude=ATTACK_SETTINGS)) != self._task_key:
            self._forget_task()
            self._victim.prepare(plan.expectation)
            self._task_key = task_key
        return self._victim

    def checked(self, plan: Plan) -> CheckedTwin:
        victim, tuned = self.victim(plan), plan.attack.tunes_twin
        if self._checked is None or self._checked[0] != tuned:
            self._checked = None
            self._checked = tuned, self._load_and_check(plan, victim)
        return self._checked[1]

    def context(self, plan: Plan) -> AttackContext:
        """What the plan's attack is given."""
        own = {name: getattr(plan.settings, name) for name in ("threat", "seed", "batch_size", "loss")}
        return replace(self.checked(plan).context, **own)

    def close(self) -> None:
        self._forget_task()
        self.clean_replies.clear()
        was_open, self._twin, self._victim = self._victim is not None, None, None
        self._stack.close()
        if was_open:
            release_memory()

    def _open_victim(self, plan: Plan) -> Victim:
        """The deployment, or else a local export of the plan's model, or else its library."""
        settings, checkpoint = plan.settings, plan.checkpoint
        if not settings.endpoint and (reason := why_no_export(checkpoint)):
            if settings.consistency:
                raise InputError(f"--consistency is part of an ONNX export, and {checkpoint.name} has none: {reason}.")
            placement = pick_placement(settings.device, "auto", for_speed=False)
            check_fits(checkpoint.name, plan.parameters, plan.twin_placement(), placement)
            self._say(f"{checkpoint.name} has no ONNX export, so transformers itself judges, in {placement.precision}.")
            return self._stack.enter_context(closing(LibraryVictim(checkpoint, placement)))
        if settings.is_deployment:
            check_fits(checkpoint.name, plan.parameters, plan.twin_placement(), None)
            return self._connections.to(settings, served_name(settings, checkpoint))
        exported, device = fitting_export(checkpoint, settings, plan.parameters, plan.twin_placement(), self._say)
        exported = with_guard(exported, plan.guard)
        identity = VictimIdentity(
            kind="local-triton" if settings.endpoint else "embedded",
            model=exported.receipt.name,
            version=exported.model_folder.name,
            weights=exported.receipt.weights,
            adapter=exported.receipt.adapter,
            graphs=exported.graphs,
        )
        if not settings.endpoint:
            return self._stack.enter_context(closing(EmbeddedVictim(exported.model_folder, identity, device)))
        server = self._stack.enter_context(serve_repository(exported.root, self._say, device=device))
        victim = connect(settings.model_copy(update={"endpoint": server.grpc_url}), identity.model)
        victim.identity = identity
        return self._stack.enter_context(closing(victim))

    def _load_and_check(self, plan: Plan, victim: Victim) -> CheckedTwin:
        placement = plan.twin_placement()
        if plan.task.query.class_tokens is not None:
            # These turn a victim's embeddings into its answers, so they must not depend on the twin's precision.
            exact = cast(ContrastiveTwin, self._load_twin(plan, Placement(placement.device, "fp32")))
            plan.task.query = exact.with_class_weights(plan.task.query)
            del exact
        checked = self._check(plan, victim, placement)
        # Some models lose too much in the half precision that we chose for speed alone.
        our_choice = plan.settings.precision == "auto" and placement.precision != "fp32"
        failed = {check.name for check in checked.preflight.checks if check.failed}
        if our_choice and failed and failed <= _ROUNDING_CAN_FAIL:
            # The half twin's weights make way.
            room = free_bytes(placement.device) + plan.parameters * BYTES[placement.precision]
            if twin_bytes(plan.parameters, "fp32") < room:
                del checked
                return self._check(plan, victim, Placement(placement.device, "fp32"))
        return checked

    def _check(self, plan: Plan, victim: Victim, placement: Placement) -> CheckedTwin:
        twin, settings = self._load_twin(plan, placement), plan.settings
        overlaps = settings.is_deployment or placement.device != "cpu"
        client = accept_frames(victim, twin.preprocessing)
        context = AttackContext(twin, client, plan.task, settings.threat, settings.seed, overlap_queries=overlaps)
        self._say("Checking the victim against the twin.")
        prober = prober_for(replace(context, victim=victim))
        of_guard, guard = stated_guard(prober, settings, plan.guard)
        checks, probes, *seconds = quick_checks(context, prober)
        preflight = Preflight(of_guard + checks, probes, placement, plan.task.query, guard, *seconds)
        return CheckedTwin(context, prober, preflight)

    def _load_twin(self, plan: Plan, placement: Placement) -> Twin:
        key = plan.attack.tunes_twin, placement
        if self._twin is None or self._twin[0] != key:
            self._drop_twin()
            self._say(f"Loading {plan.checkpoint.name} in {placement.precision} on {placement.device}.")
            self._twin = key, load_twin(plan.checkpoint, placement.device, placement.precision)
        return self._twin[1]

    def _drop_twin(self) -> None:
        if self._twin:
            self._twin = None
            # Now, because the next twin may need its memory.
            release_memory()

    def _forget_task(self) -> None:
        self._task_key, self._checked = "", None
