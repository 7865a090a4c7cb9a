{% from 'app/release.jinja' import install with context %}
{{ install(pillar.release) }}
