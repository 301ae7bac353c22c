"""How much each stage of `auto` may spend, at each effort."""

from dataclasses import dataclass, replace

from attack_client.attacks.effort import BLACK_BOX_QUERIES, Effort


@dataclass(frozen=True)
class EffortConfig:
    long_steps: int  # Of a run on an image that it may break.
    restart_count: int  # The most runs that follow it, of each kind.
    refinement_count: int  # The most rounds of local search from the best point.
    # Multiplies how far from success an image may be, and still enter a stage.
    threshold_scale: float
    black_box_queries: int  # For each of `auto-score` and `auto-label`, where gradients are masked.
    trial_queries: tuple[int, int] = (24, 250)  # Of the two runs of `auto-score` that find that out.
    # No diagnosis spares an image a stage: all gradients count as unreliable, and every survivor is attacked by labels.
    is_exhaustive: bool = False
    smooths_reliable_gradients: bool = True  # Whether images with reliable gradients enter the smoothed stages too.

    def reduce_for_radius_search(self) -> EffortConfig:
        """Return a cheaper copy for each radius of a minimum-norm search: fewer steps, restarts and refinements.

        Unless it is exhaustive, images with reliable gradients also skip the smoothed stages.
        """
        return replace(
            self,
            long_steps=self.long_steps // 2,
            restart_count=self.restart_count // 4,
            refinement_count=self.refinement_count // 3,
            smooths_reliable_gradients=self.is_exhaustive,
        )


EFFORT_CONFIGS = {
    Effort.QUICK: EffortConfig(30, 0, 0, 0.5, BLACK_BOX_QUERIES[Effort.QUICK]),
    Effort.STANDARD: EffortConfig(100, 3, 3, 1, BLACK_BOX_QUERIES[Effort.STANDARD]),
    Effort.THOROUGH: EffortConfig(200, 8, 9, 2, BLACK_BOX_QUERIES[Effort.THOROUGH], (1000, 2000), is_exhaustive=True),
}
