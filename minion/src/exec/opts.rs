//! The minion's settings as templates and `config.*` see them.

use brine_runtime::config::fixed_settings;
use brine_sls::data::module_defaults;
use brine_wire::value::{Map, Value, json, text};
use nix::unistd::Uid;

use super::{CallContext, Process};

/// Brine settings that also have a default in Salt. As in Salt, that default hides a grain or
/// pillar key of the same name. Other defaults, such as that of `mine_functions`, must not.
const SETTINGS_WITH_SALT_DEFAULTS: &str = "beacons failhard file_client log_level master_failback \
    master_failback_interval master_port master_type mine_enabled mine_interval pillar_mask_output \
    pillarenv pillarenv_from_saltenv random_master saltenv schedule sls_list startup_states \
    state_output state_queue state_top_saltenv state_verbose test";

/// Salt's defaults for minion settings that Brine does not have.
const SALT_DEFAULTS: &str = include_str!("salt_defaults.json");

/// The value that `config.*` falls back to when no setting, grain or pillar key has the name.
pub(crate) fn fallback(ctx: &CallContext, name: &str) -> Option<Value> {
    match name {
        // Salt has no default for these, so state trees supply their own.
        "include" | "mine_functions" | "nodegroups" | "obfuscate_templates" => None,
        _ => module_defaults().get(name).cloned().or_else(|| ctx.settings.raw.default_of(name)),
    }
}

/// Returns the config files' values merged over the defaults, plus the resolved id and directories.
pub(crate) fn settings(ctx: &CallContext) -> Map {
    let (settings, mut all) = (&ctx.settings, fixed_settings().clone());
    let (paths, directory) = (&settings.paths, settings.raw.dir());
    all.extend(text::decode_map(SALT_DEFAULTS).expect("it is a map"));
    let declared = SETTINGS_WITH_SALT_DEFAULTS.split_whitespace();
    all.extend(declared.map(|name| (name, settings.raw.default_of(name).unwrap_or_default())));
    let user = brine_runtime::accounts::user_by_id(Uid::effective()).ok().flatten();
    all.extend([
        ("default_include", json!("minion.d/*.conf")),
        ("extension_modules", paths.data.join("extmods").to_string_lossy().into()),
        ("file_roots", json!({"base": ["/srv/salt"]})),
        ("master", json!("localhost")),
        ("pillar_roots", json!({"base": ["/srv/pillar"]})),
        ("root_dir", json!("/")),
        ("user", user.map_or(Uid::effective().to_string(), |user| user.name).into()),
    ]);

    // The minion's own settings would hide the resource's grains and pillar, and may have secrets.
    if let Some(managed) = ctx.managed() {
        all.retain(|name, _| name != "extension_modules");
        all.extend([("id", json!(managed.name.id)), ("__cli", json!("salt-ssh"))]);
        return all;
    }
    for (name, value) in settings.raw.values() {
        // A setting that is null takes its default.
        if !value.is_null() || !all.contains_key(name) {
            all.insert(name, value.clone());
        }
    }
    for (name, path) in [
        ("cachedir", &*paths.data),
        ("conf_file", &directory.join("minion")),
        ("config_dir", directory),
        ("pki_dir", &paths.pki),
        ("sock_dir", &paths.sockets),
    ] {
        all.insert(name, path.to_string_lossy().into());
    }
    all.insert("id", settings.id.as_str().into());
    all.extend(ctx.is_local().then(|| ("file_client", "local".into())));
    // Formulas read this to detect how they were called.
    let is_daemon = matches!(ctx.process, Process::Daemon(_));
    all.insert("__cli", if is_daemon { "salt-minion" } else { "salt-call" }.into());
    all
}
