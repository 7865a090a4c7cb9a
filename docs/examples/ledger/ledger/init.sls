{#- `store` stands for the application's own replicated data: a directory that every unit sees. #}
{%- set store = pillar['ledger']['store'] %}
{%- set home = pillar['ledger']['homes'] ~ '/' ~ grains['id'] %}

ledger-config:
  file.managed:
    - name: {{ home }}/ledger.conf
    - source: salt://ledger/ledger.conf.jinja
    - template: jinja
    - makedirs: True

ledger-units:
  plan.ready:
    - name: ledger
    - until: complete
    - timeout: 600

# The plan picks one unit. The store remembers, in case a later run has another leader.
ledger-initialise:
  cmd.run:
    - name: echo "$UNIT" >> initialised
    - cwd: {{ store }}
    - env: {UNIT: {{ grains['id'] | json }}}
    - onlyif:
      - fun: plan.is_leader
        name: ledger
    - creates: {{ store }}/initialised
    - require:
      - ledger-config
      - ledger-units

ledger-start:
  cmd.run:
    - name: test -s initialised && touch "$UNIT_HOME/started"
    - cwd: {{ store }}
    - env: {UNIT_HOME: {{ home | json }}}
    - creates: {{ home }}/started
    - retry: {attempts: 300, interval: 0.2}
    - require:
      - ledger-initialise
