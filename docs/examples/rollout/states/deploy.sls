# brine-run state.orchestrate deploy pillar='{release: 2, previous: 1}'
{% set site = pillar.site %}

web:
  salt.rollout:
    - tgt: G@role:web
    - tgt_type: compound
    - sls: [app]
    - pillar: {{ {'release': pillar.release, 'previous': pillar.previous} | json }}
    - waves: [1, 50%]
    - spread_by: rack
    - before:
        tgt: lb1
        fun: cmd.run
        arg: ['{{ site.dir }}/lb/set_state.py drain "$target"']
    - check:
        fun: http.query
        arg: ['http://{{ site.check }}/$target']
        retry: {attempts: 3, interval: 0.5}
    - after:
        tgt: lb1
        fun: cmd.run
        arg: ['{{ site.dir }}/lb/set_state.py ready "$target"']
    - max_failures: 0
    - rollback: [app.previous]
