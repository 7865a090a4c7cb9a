site:
  dir: /srv/example
  listen: 0.0.0.0:8080
  check: lb1.example.org:8081
  servers:
    web1: 192.0.2.11:8000
    web2: 192.0.2.12:8000
    web3: 192.0.2.13:8000
    web4: 192.0.2.14:8000
