"""The report on one PPO run, or on several side by side."""

from surefoot.ppo.spec import PPOSpec
from surefoot.runs.report import Chart, Column, Report, first, last, last_tenth

REPORT = Report(
    spec=PPOSpec,
    title="PPO on {}",
    columns=[
        Column("Steps", "step"),
        Column("Seconds", "seconds"),
        Column("First training return", "episode_return", first),
        Column("Last training return", "episode_return", last),
        Column("Best evaluation", "eval_return"),
        Column("Last evaluation", "eval_return", last),
        Column("Final policy's return", "eval_return", last, is_final=True),
        Column("Success rate", "eval_success_rate", last, is_optional=True, is_final=True),
    ],
    scores=[
        Column("Evaluation return", "eval_return", last, is_final=True),
        Column("Training return", "episode_return", last_tenth),
    ],
    results=[
        Chart("eval_return", "Evaluation return", "Deterministic actions, on fixed episodes."),
        Chart("episode_return", "Training return", "Sampled actions, in the episodes trained on."),
        Chart("eval_success_rate", "Success rate", "The fraction of evaluation episodes."),
        Chart("success_rate", "Training success rate", "The fraction of the episodes trained on."),
        Chart("eval_info/", "", "From the last info of each evaluation episode."),
        Chart("info/", "", "From the last info of each training episode."),
    ],
    diagnostics=[
        Chart("episode_length", "Episode length", "In steps, during training."),
        Chart("policy_loss", "Policy loss", "The clipped surrogate; it hovers near 0."),
        Chart("value_loss", "Value loss", "Half the critic's squared error."),
        Chart("explained_variance", "Explained variance", "1 is a perfect critic, 0 a constant."),
        Chart("entropy", "Entropy", "It falls as the policy becomes deterministic."),
        Chart("kl", "KL divergence", "How far each update moves the policy."),
        Chart("clip_fraction", "Clip fraction", "The fraction of samples outside the clip range."),
        Chart("policy_loss_change", "Change in policy loss", "Over an update; below 0 is a gain."),
        Chart("value_loss_change", "Change in value loss", "Over an update; below 0 is a gain."),
        Chart("curiosity_reward", "Intrinsic reward", "A step's bonus, scaled and weighted."),
        Chart("curiosity_loss", "Curiosity loss", "The error of the model behind the bonus."),
    ],
)
