//! Handles settings that no section declares: ignores them, warns, or fails.

use anyhow::bail;
use nix::unistd::Uid;

use super::{Paths, Settings, salt_settings};
use crate::{python, spelling, yaml};

/// Salt settings for internals that Brine does not have. They are ignored silently.
const NOT_NEEDED: &str = "
    acceptance_wait_time acceptance_wait_time_max auth_safemode auth_timeout auth_tries con_cache
    enable_fqdns_grains enable_gpu_grains enable_zip_modules git_pillar_global_lock
    git_pillar_provider git_pillar_pubkey gitfs_pubkey
    gitfs_global_lock gitfs_provider grains_cache grains_cache_expiration
    ipc_mode ipc_write_buffer keysize master_alive_interval metadata_server_grains
    multiprocessing ping_interval ping_on_rotate pub_hwm publish_port publish_session
    reactor_refresh_interval reactor_worker_hwm reactor_worker_threads
    random_reauth_delay recon_default recon_max recon_randomize rotate_aes_key sock_pool_size
    tcp_keepalive tcp_keepalive_cnt tcp_keepalive_idle tcp_keepalive_intvl tcp_master_pub_port
    tcp_master_publish_pull tcp_master_pull_port tcp_master_workers tcp_pub_port tcp_pull_port
    transport worker_threads zmq_backlog zmq_filtering zmq_monitor";

/// Modules read these with `config.option`, since grains and pillar can set them too.
const MODULE_OPTIONS: &str = "aliases.file hosts.file iptables.save_filters";

/// Unsupported Salt settings that affect what is applied or trusted. They are accepted only when
/// false or empty.
const HARMLESS_IF_OFF: &str = "
    always_verify_signature autoreject_file cmd_blacklist_glob cmd_whitelist_glob decrypt_pillar
    append_minionid_config_dirs backup_mode cluster_key_pass cluster_pub_fingerprint disable_beacons
    disable_grains disable_pillars disable_renders disable_runners disable_states disable_wheels
    git_pillar_disable_saltenv_mapping id_function key_pass
    disabled_requisites environment ext_pillar ext_pillar_first
    external_auth failhard fips_mode
    gitfs_disable_saltenv_mapping gitfs_fallback gitfs_remotes
    fileserver_ignoresymlinks gitfs_env_blacklist gitfs_env_whitelist gitfs_saltenv grains_blacklist
    global_state_conditions mine_get pillar_raise_on_missing umask whitelist_state_modules
    gitfs_saltenv_blacklist gitfs_saltenv_whitelist
    eauth_acl_module keep_acl_in_token auth.enable_expanded_auth_matching client_acl
    client_acl_blacklist lock_saltenv master_tops module_executors open_mode
    pillarenv pillarenv_from_saltenv providers
    publisher_acl publisher_acl_blacklist renderer_blacklist renderer_whitelist saltenv ssl
    state_events sudo_user test verify_master_pubkey_sign whitelist_modules";

/// More such settings, each with the values that match Brine's behaviour.
const HARMLESS_IF: &[(&str, &[&str])] = &[
    ("fileserver_backend", &["[roots]", "roots"]),
    ("fileserver_followsymlinks", &["true"]),
    ("git_pillar_ref_types", REF_TYPES),
    ("git_pillar_refspecs", REFSPECS),
    ("gitfs_ref_types", REF_TYPES),
    ("gitfs_refspecs", REFSPECS),
    ("renderer", &["jinja|yaml", "jinja | yaml", "yaml_jinja"]),
    ("state_auto_order", &["true"]),
];

const REF_TYPES: &[&str] = &["[]", "[branch, tag, sha]"];
const REFSPECS: &[&str] =
    &["[]", "['+refs/heads/*:refs/remotes/origin/*', '+refs/tags/*:refs/tags/*']"];

/// Returns the warnings to log, or an error that names every setting that cannot be ignored.
pub(super) fn check(settings: &Settings) -> anyhow::Result<Vec<String>> {
    let declared = settings.declared().clone();
    let (mut warnings, mut errors) = (Vec::new(), Vec::new());
    for (key, value) in settings.values() {
        let listed = |names: &str| names.split_whitespace().any(|name| key == name);
        if declared.contains_key(key.as_str()) || listed(NOT_NEEDED) || listed(MODULE_OPTIONS) {
            continue;
        }
        // SaltGUI reads these through the wheel function `config.values`.
        if key.starts_with("saltgui_") {
            continue;
        }
        let harmless = match HARMLESS_IF.iter().find(|(name, _)| key == name) {
            Some((_, texts)) => {
                value.is_null() || texts.iter().any(|text| yaml::load(text).as_ref() == Ok(value))
            }
            None if key == "user" => {
                !python::is_true(value)
                    || value.as_str().is_some_and(|name| is_own_user(name, settings))
            }
            None if listed(HARMLESS_IF_OFF) => !python::is_true(value),
            None if let Some(why) = salt_settings::why_ignored(key) => {
                let why = format!("this setting of Salt's does not apply, and is ignored: {why}");
                warnings.push(settings.invalid(key, why).to_string());
                continue;
            }
            None => {
                let known = declared.keys().copied().chain(HARMLESS_IF_OFF.split_whitespace());
                let known = known.chain(HARMLESS_IF.iter().map(|(name, _)| *name));
                let why = match spelling::nearest(key, known) {
                    Some(name) => format!("unknown setting, ignored; did you mean `{name}`?"),
                    None => "unknown setting, ignored".into(),
                };
                warnings.push(settings.invalid(key, why).to_string());
                continue;
            }
        };
        if !harmless {
            let why = "Brine does not support this value, and ignoring it would change what is \
                       applied or trusted; remove the setting to start without it";
            errors.push(settings.invalid(key, why).to_string());
        }
    }
    if !errors.is_empty() {
        bail!(errors.join("\n"));
    }
    Ok(warnings)
}

/// Whether `name` is the user that the daemon runs as. Brine never switches user: whatever starts
/// it does. A client run by root counts as the daemon's user.
fn is_own_user(name: &str, settings: &Settings) -> bool {
    let owner = Paths::new(settings).ok().and_then(|paths| paths.non_root_owner());
    let own = owner.map_or(Uid::effective(), |owner| owner.uid);
    crate::accounts::user(name).is_ok_and(|user| user.is_some_and(|user| user.uid == own))
}
