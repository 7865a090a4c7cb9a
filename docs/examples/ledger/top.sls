base:
  'role:ledger':
    - match: grain
    - ledger
