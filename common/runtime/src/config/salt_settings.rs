//! The names of Salt's settings that Brine ignores with a warning. `*` stands for any text.

/// Each reason for the warning, with the settings that it is given for.
const IGNORED: &[(&str, &str)] = &[
    (
        "Brine logs to standard error; see `log_level` and `log_format`",
        "log_datefmt* log_file log_fmt_* log_granular_levels log_level_logfile log_rotate_*
         key_logfile",
    ),
    (
        "Brine loads Python in its own way, and only some kinds of modules",
        "*_dirs autoload_dynamic_modules clean_dynamic_modules cython_enable disable_returners
         engines extension_modules extmod_* features grains_deep_merge modules_max_memory
         optimization_order saltpip_* use_superseded yaml_utf8",
    ),
    (
        "Brine has no returners, and stores every job on the master; see `keep_jobs_seconds`",
        "archive_jobs cache_jobs event_return* ext_job_cache job_cache job_cache_store_endtime
         keep_jobs master_job_cache mine_return_job pub_ret return runner_returns",
    ),
    (
        "Brine authenticates and encrypts every message with its own protocol",
        "auth_mode cluster_encryption_algorithm disable_aes_with_tls drop_messages_signature_fail
         encryption_algorithm master_pubkey_signature master_sign_* master_use_pubkey_signature
         minimum_auth_version minion_sign_messages permissive_pki_access publish_signing_algorithm
         require_minion_sign_messages sign_pub_messages signing_algorithm signing_key_pass",
    ),
    (
        "minions cannot publish jobs, call runners, upload files or revoke keys",
        "allow_minion_key_revoke file_recv file_recv_max_size minionfs_* on_demand_ext_pillar peer
         peer_run",
    ),
    (
        "keys are accepted only by `brine-key`, `auto_accept`, `autosign_file` and pre-seeding",
        "auth_events_autosign_grains auth_events_pend_autosign_grains autosign_grains
         autosign_grains_dir autosign_timeout",
    ),
    ("Brine does not limit the number of minions", "max_minions"),
    ("the pillar never has the master's settings", "pillar_opts"),
    (
        "Brine connects directly, and from any address",
        "git_pillar_proxy gitfs_proxy no_proxy proxy_host proxy_password proxy_port proxy_username
         source_address source_interface_name source_publish_port source_ret_port",
    ),
    (
        "output is chosen by flags, `state_output` and `state_verbose`",
        "color color_theme out.table.* output output_file output_indent state_compress_ids
         state_output_diff state_output_exclude state_output_pct state_output_profile
         state_output_terse state_tabular strip_colors",
    ),
    ("Brine has no scheduler on the master", "schedule"),
    (
        "Brine does not have this part of Salt",
        "add_proxymodule_to_opts api_logfile api_pidfile auth.ldap.* auth.pam.* azurefs*
         client_acl_verify detect_remote_minions external_nodes fileserver_events master_id
         discovery django_auth_* eauth_tokens* enable_ssh_minions halite hgfs_*
         master_roots master_stats* metrics min_extra_mods netapi_* order_masters pass_* password
         permissive_acl proxy_* range_server regen_thin remote_minions_port resource_pillar_key
         rest_* roster* s3* search snapper_states* sqlite_queue_dir ssh_* start_event_grains
         sudo_acl svnfs_* syndic_* thin_* thorium* token_* tracing update_restart_services
         update_url username win_* winrepo_*",
    ),
    (
        "it tunes how Salt works inside",
        "*_niceness *_pub_hwm auth_retries beacons_before_connect bootstrap_delay cache cache_sreqs
         cluster_auto_replace_voters cluster_demote_cooldown cluster_isolated_filesystem
         cluster_max_* cluster_min_voters cluster_mode cluster_pki_dir cluster_voter_* cmd_safe
         conf_file decrypt_pillar_* dummy_pub enable_legacy_startup_events enable_lspci
         enforce_mine_cache event_match_type file_buffer_size fileserver_interval
         fileserver_limit_traversal fileserver_list_cache_time fileserver_verify_config
         gather_job_timeout git_pillar_depth git_pillar_verify_config gitfs_depth gpg_cache*
         gpg_decrypt_must_succeed grains_refresh_* hash_type http_connect_timeout http_max_body
         http_request_timeout ipv6 key_cache keys.cache_driver local loop_interval
         maintenance_interval master_async_mworker master_mworker_max_inflight master_shuffle
         master_tops_first master_tries master_uri_format max_event_size max_open_files memcache_*
         minion_data_cache_events minion_id_caching minion_jid_queue_hwm minion_pillar_cache
         minion_restart_command pidfile pillar.cache_driver pillar_cache* pillar_version
         preserve_minion_cache process_count_max pub_server_write_queue_size publish_drain_timeout
         publish_timeout random_startup_delay rejected_retry request_channel_* request_server_*
         resolve_dns_fallback restart_on_error retry_dns* return_retry_* roots_update_interval
         salt_cp_chunk_size scheduler_before_connect serial
         tcp_authentication_retries tcp_reconnect_backoff top_file unique_jid use_master_when_local
         use_os_truststore verify_env worker_pools*",
    ),
    (
        "only the master reads it",
        "auth_events auto_accept autosign_file cli_summary cluster_id cluster_peers
         cluster_pool_port git_pillar_base git_pillar_branch git_pillar_env git_pillar_fallback
         git_pillar_includes git_pillar_insecure_auth git_pillar_passphrase git_pillar_password
         git_pillar_privkey git_pillar_root git_pillar_ssl_verify git_pillar_update_interval
         git_pillar_user gitfs_base gitfs_insecure_auth gitfs_mountpoint gitfs_passphrase
         gitfs_password gitfs_privkey gitfs_root gitfs_ssl_verify gitfs_update_interval gitfs_user
         cluster_secret interface keep_jobs_seconds minion_data_cache pillar_safe_render_error
         presence_events reactor ret_port show_jid show_timeout timeout",
    ),
    (
        "only the minion reads it",
        "append_domain beacons disable_modules file_client grains master master_failback
         master_failback_interval master_finger master_port master_type mine_enabled mine_functions
         mine_interval minion_id_lowercase minion_id_remove_domain multifunc_ordered
         pillar_mask_output random_master sls_list startup_states state_max_parallel state_queue",
    ),
];

/// Why `key` does not apply, if it is one of these settings.
pub(super) fn why_ignored(key: &str) -> Option<&'static str> {
    let matches = |name: &str| match name.split_once('*') {
        Some((start, end)) => key.starts_with(start) && key.ends_with(end),
        None => key == name,
    };
    IGNORED.iter().find(|(_, names)| names.split_whitespace().any(matches)).map(|(why, _)| *why)
}
