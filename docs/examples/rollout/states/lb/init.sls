# Start the balancer with: haproxy -f /srv/example/lb/haproxy.cfg
{{ pillar.site.dir }}/lb/haproxy.cfg:
  file.managed:
    - source: salt://lb/haproxy.cfg
    - template: jinja
    - makedirs: True

{{ pillar.site.dir }}/lb/set_state.py:
  file.managed:
    - source: salt://lb/set_state.py
    - mode: '0755'
