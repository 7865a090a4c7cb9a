"""Helpers for custom modules."""

# Functions that were here until Salt 3000, and that older modules still call.
_MOVED = {
    "arg_lookup": "salt.utils.args.arg_lookup",
    "check_or_die": "salt.utils.path.check_or_die",
    "clean_kwargs": "salt.utils.args.clean_kwargs",
    "compare_dicts": "salt.utils.data.compare_dicts",
    "exactly_one": "salt.utils.data.exactly_one",
    "flopen": "salt.utils.files.flopen",
    "fopen": "salt.utils.files.fopen",
    "gen_mac": "salt.utils.network.gen_mac",
    "gen_state_tag": "salt.utils.state.gen_tag",
    "get_hash": "salt.utils.hashutils.get_hash",
    "is_darwin": "salt.utils.platform.is_darwin",
    "is_linux": "salt.utils.platform.is_linux",
    "is_proxy": "salt.utils.platform.is_proxy",
    "is_true": "salt.utils.data.is_true",
    "is_windows": "salt.utils.platform.is_windows",
    "mkstemp": "salt.utils.files.mkstemp",
    "namespaced_function": "salt.utils.functools.namespaced_function",
    "to_bytes": "salt.utils.stringutils.to_bytes",
    "to_str": "salt.utils.stringutils.to_str",
    "traverse_dict_and_list": "salt.utils.data.traverse_dict_and_list",
    "version_cmp": "salt.utils.versions.version_cmp",
    "warn_until": "salt.utils.versions.warn_until",
    "which": "salt.utils.path.which",
    "which_bin": "salt.utils.path.which_bin",
}
