"""Finds the shards of conversations to blame for a rejection.

Wrong labels look like right ones to any statistic of the text. But the champion, who has learnt the task, finds them
far less likely than the answers of held-out conversations.
"""

from collections.abc import Iterator

from configs.run_config import RunConfig
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import EVAL, Manifest, Shard, Source, Split
from headrace.registry import Quarantined
from tasks.retraining.earlier_work import departs_from
from tasks.retraining.gate import can_be_scored, mean_score, score_model
from tasks.retraining.night import Night
from tasks.retraining.quarantine import source_path

_SAMPLED = 200  # conversations of each shard
_TIMES_THE_USUAL, _BEYOND_THAT = 1.5, 0.03  # bits per byte


def _scores_of_champion(night: Night, checkpoint: str, samples: dict[str, Split]) -> dict[str, float]:
    folder = night.config.run_folder.data
    drawn = {
        name: Gate.draw(Manifest(train=split, eval=split), _SAMPLED, folder, EVAL) for name, split in samples.items()
    }
    gates = {name: gate for name, gate in drawn.items() if gate}
    scores = score_model(night.config, checkpoint, {name: gate.split(folder) for name, gate in gates.items()})
    return {name: mean_score(scores[name], gate) for name, gate in gates.items()}


def _conversations_by_path(train: Split) -> Iterator[tuple[str, Source, Shard]]:
    for source in train.without_text().sources:
        for shard in dict.fromkeys(source.shards):
            yield source_path(shard), source, shard


def shards_with_wrong_answers(night: Night, settings: RunConfig) -> list[Quarantined]:
    """`settings` are as they were given. If one has changed, that may be the cause, and nothing is blamed."""
    champion, selection = night.champion, night.plan.selection
    if not champion or not selection or selection.train.kind != "conversations":
        return []
    if departs_from(champion, settings) or not can_be_scored(night, champion):
        return []
    suspects = {each.path: each for each in selection.spared}
    samples, names = {}, {}
    for at, (path, source, shard) in enumerate(_conversations_by_path(selection.train)):
        names[f"shard-{at}"] = path
        samples[f"shard-{at}"] = selection.train.replace(sources=(source.replace(shards=(shard,)),))
    pinned = (champion.score_on(gate) for gate in night.records.gate_sets.values() if gate.kind == "conversations")
    usual = [score for score in pinned if score is not None]
    if usual:  # otherwise the replay stands in for held-out conversations
        samples = {name: split for name, split in samples.items() if names[name] in suspects}
    if not any(names[name] in suspects for name in samples):
        return []
    scores = _scores_of_champion(night, night.registry.checkpoint(champion), samples)
    usual = usual or [min(scores.values())]
    blamed = []
    for name, score in scores.items():
        if names[name] in suspects and score > _TIMES_THE_USUAL * max(usual) + _BEYOND_THAT:
            reason = (
                f"it was new to {night.name}, which was rejected, and it stands out: the champion needs {score:.3g} "
                f"bits per byte for its answers, against {max(usual):.3g} for the usual ones"
            )
            blamed.append(suspects[names[name]].replace(reason=reason))
    return blamed
