"""The keywords of a state that are meant for the state run, and not for its function."""

_REVERSIBLE = ("listen", "onchanges", "onfail", "prereq", "require", "watch")

STATE_REQUISITE_IN_KEYWORDS = frozenset(f"{name}_in" for name in _REVERSIBLE)
STATE_REQUISITE_KEYWORDS = frozenset(
    [*_REVERSIBLE, "onfail_all", "onfail_stop", "prerequired"]
    + [f"{name}_any" for name in ("onchanges", "onfail", "require", "watch")]
)
_OPTIONS = """check_cmd cmd_opts_exclude creates failhard fire_event fun no_log onlyif order parallel
    reload_grains reload_modules reload_pillar retry runas runas_password saltenv state umask unless
    use use_in"""
_OF_RUN = "env id orchestration_jid prereq prerequiring sls sls_included_from umask"
_OF_JOB = """arg fun jid minion_is_target pid pure_resource_target resource_job resource_target
    resource_targets ret tgt tgt_type user"""
STATE_RUNTIME_KEYWORDS = frozenset(
    _OPTIONS.split()
    + [f"__{name}__" for name in _OF_RUN.split()]
    + [f"__pub_{name}" for name in _OF_JOB.split()]
)
STATE_INTERNAL_KEYWORDS = (
    STATE_REQUISITE_KEYWORDS | STATE_REQUISITE_IN_KEYWORDS | STATE_RUNTIME_KEYWORDS
)
