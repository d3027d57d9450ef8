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
        expr: >
          paceline_agents == 0
          unless on (instance) rate(paceline_decisions_total[5m]) > 0
        for: 5m
        annotations:
          summary: No agent is connected, and no decisions come. See the agents' logs, under paceline.agent.

      - alert: PacelineNotLearning
        expr: paceline_update_age_seconds > 3600
        annotations:
          summary: "{{ $labels.policy }} has had no update for an hour."

      # Not for decisions by id, which a bandit learns from at any age.
      - alert: PacelineStaleData
        expr: paceline_policy_lag > 32 unless paceline_decisions_total > 0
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

      - alert: PacelineWorseThanTheRule
        expr: paceline_gain_high < 0
        for: 15m
        annotations:
          summary: "The release of {{ $labels.policy }} is clearly worse than the rule."

      - alert: PacelineGuardrailBreached
        expr: paceline_guardrail_breached == 1 or paceline_guardrail_rise_low > paceline_guardrail_margin
        annotations:
          summary: "{{ $labels.metric }} of {{ $labels.policy }} has risen past its margin."

      - alert: PacelineFeatureDrift
        expr: paceline_drift > 0
        for: 5m
        annotations:
          summary: "{{ $labels.feature }} has left the range that {{ $labels.policy }} was trained on."

      - alert: PacelineRewardFell
        expr: paceline_reward_fell == 1
        for: 5m
        annotations:
          summary: "The release of {{ $labels.policy }} earns less than it did. See the status page."

      - alert: PacelineFaultyRewards
        expr: >
          rate(paceline_faulty_rewards_total[10m])
          > ignoring (reason) group_left 0.01 * rate(paceline_decisions_total[10m])
        for: 10m
        annotations:
          summary: "Over a hundredth of the rewards of {{ $labels.policy }} are {{ $labels.reason }}."

      - alert: PacelineConflictingIds
        expr: increase(paceline_decisions_conflicting_total[10m]) > 0
        annotations:
          summary: "Different decisions of {{ $labels.policy }} share an id, and are left out."

      - alert: PacelineCannotStore
        expr: increase(paceline_http_refusals_total{status=~"5.."}[5m]) > 0
        annotations:
          summary: HTTP requests fail on the server's side. Check that its disk is not full.

      - alert: PacelineLeftPaused
        expr: paceline_paused == 1
        for: 1d
        annotations:
          summary: "{{ $labels.policy }} promotes nothing until paceline unpause."
