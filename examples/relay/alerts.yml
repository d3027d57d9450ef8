# Prometheus alert rules for a Paceline server. Check edits with: promtool check rules alerts.yml
groups:
  - name: paceline
    rules:
      - alert: PacelineDown
        expr: up{job="paceline"} == 0 or paceline_training == 0
        for: 2m
        annotations:
          summary: The server is down or has stopped learning. Agents play their last release.

      - alert: PacelineNoAgents
        expr: paceline_agents == 0
        for: 5m
        annotations:
          summary: No agent is connected. See their logs, under paceline.agent.

      - alert: PacelineNotLearning
        expr: paceline_update_age_seconds > 3600
        annotations:
          summary: "{{ $labels.policy }} has had no update for an hour."

      - alert: PacelineStaleData
        expr: paceline_policy_lag > 32
        for: 15m
        annotations:
          summary: "{{ $labels.policy }} learns from steps that are half as old as max_lag allows."

      - alert: PacelineDroppingSteps
        expr: >
          sum without (reason) (rate(paceline_steps_dropped_total[10m]))
          > 0.1 * rate(paceline_steps_received_total[10m])
        for: 10m
        annotations:
          summary: "Over a tenth of the steps of {{ $labels.policy }} are dropped."

      - alert: PacelineRewardsExpiring
        expr: >
          rate(paceline_rewards_expired_total[10m])
          > 0.01 * rate(paceline_steps_received_total[10m])
        for: 10m
        annotations:
          summary: "Rewards of {{ $labels.policy }} do not come in time, which may bias it."

      # Against the same hour of yesterday, whichever versions were released.
      - alert: PacelineReleaseGotWorse
        expr: >
          paceline_reward_per_step{side="released"}
          < paceline_reward_per_step{side="released"} offset 1d
          - 0.2 * abs(paceline_reward_per_step{side="released"} offset 1d)
        for: 15m
        annotations:
          summary: "The release of {{ $labels.policy }} earns a fifth less. Consider paceline rollback."
