//! Salt settings that have one fixed value in Brine.

use std::sync::LazyLock;

use brine_wire::value::{Map, text};

const FIXED: &str = r#"{
    "default_top": "base", "env_order": [], "file_buffer_size": 262144, "file_ignore_glob": [],
    "file_ignore_regex": [], "fileserver_backend": ["roots"], "fileserver_followsymlinks": true,
    "fileserver_ignoresymlinks": false, "fips_mode": false, "gpg_decrypt_must_succeed": true,
    "hash_type": "sha256", "keysize": 2048, "lock_saltenv": false, "open_mode": false,
    "pillar_includes_override_sls": false, "pillar_merge_lists": false, "pillar_opts": false,
    "pillar_source_merging_strategy": "smart", "renderer": "jinja|yaml", "renderer_blacklist": [],
    "renderer_whitelist": [], "state_aggregate": false, "state_auto_order": true,
    "state_events": false, "state_top": "top.sls", "top_file_merging_strategy": "merge",
    "transport": "zeromq"
}"#;

/// The fixed settings, at Salt's defaults. Templates read them through `opts` and `config.get`.
pub fn fixed_settings() -> &'static Map {
    static PARSED: LazyLock<Map> = LazyLock::new(|| text::decode_map(FIXED).expect("it is a map"));
    &PARSED
}
