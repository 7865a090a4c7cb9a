//! The functions that templates see during `state.check`, which must not change the host.

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::Result;
use brine_matchers::Pattern;
use brine_runtime::locked::Locked;
use brine_sls::template::Functions;
use brine_wire::Call;
use brine_wire::value::Value;

use crate::loader::AllFunctions;

/// Globs of the read-only functions. Only these are run, because a check renders files that were
/// meant for other hosts.
const READ_ONLY_FUNCTIONS: &str = "\
    aliases.get_target aliases.has_target aliases.list_aliases alternatives.check_* \
    alternatives.display alternatives.show_* apache.check_* cmd.has_exec cmd.shells cmd.which \
    cmd.which_bin config.* cp.envs cp.get_file_str cp.hash_file cp.list_* cp.stat_file \
    cron.get_entry cron.list_tab cron.ls cron.raw_cron debconf.get_selections debconf.show dig.* \
    disk.* dnsutil.* environ.get environ.has_value environ.item* file.*exists file.access \
    file.basename file.check_hash file.contains* file.dirname file.diskusage file.find \
    file.get_* file.gid_to_group file.grep file.group_to_gid file.is_* file.join file.lsattr \
    file.lstat file.normpath file.pardir file.path_exists_glob file.read* file.search \
    file.seek_read file.stats file.statvfs file.uid_to_user file.user_to_uid git.config_get* \
    git.current_branch git.list_* git.revision git.version grains.equals grains.fetch \
    grains.filter_by grains.get grains.has_value grains.item* grains.ls group.getent group.info \
    hashutil.base64_encodefile hosts.get_* hosts.has_pair hosts.list_hosts ini.get_* \
    iptables.build_rule iptables.check* iptables.get_* iptables.version kmod.available \
    kmod.check_available kmod.is_loaded kmod.lsmod kmod.mod_list locale.avail locale.get_locale \
    locale.list_avail match.* mine.get mine.valid mount.active mount.fstab mount.get_* \
    mount.is_mounted mount.swaps network.* pillar.* pkg.*version* pkg.file_list pkg.get_repo \
    pkg.info_installed pkg.list_holds pkg.list_pkgs pkg.list_repos pkg.normalize_name pkg.owner \
    plan.* schedule.is_enabled schedule.list service.available service.disabled service.enabled \
    service.get_* service.masked service.missing service.show service.status shadow.default_hash \
    shadow.gen_password shadow.info slsutil.* ssh.auth_keys ssh.check_* \
    ssh.get_known_host_entries ssh.host_keys ssh.user_keys state.list_disabled state.sls_exists \
    status.* sys.* sysctl.default_config sysctl.get sysctl.show test.version timezone.get_* \
    timezone.zone_compare user.getent user.info user.list_* user.primary_group";

/// Read-only functions run, and the others return empty text.
pub(crate) struct ReadOnlyFunctions {
    pub(crate) all: AllFunctions,
    pub(crate) not_run: Mutex<BTreeSet<String>>,
}

impl Functions for ReadOnlyFunctions {
    /// Claims to have every function, so that rendering continues past an unsupported one.
    fn has(&self, _: &str) -> bool {
        true
    }

    fn call(&self, call: &Call) -> Result<Value> {
        let name = &call.function;
        let is_read_only = READ_ONLY_FUNCTIONS
            .split_whitespace()
            .any(|glob| matches!(Pattern::glob(glob).matches(name), Ok(true)));
        let deletes = name == "file.find"
            && (call.kwargs.iter().any(|it| it.0 == "delete" || it.0 == "args")
                || call.args.iter().any(|it| it.value == "delete"));
        if is_read_only && !deletes && self.all.has(name) {
            let mut call = call.clone();
            if ["pkg.latest_version", "pkg.available_version"].contains(&name.as_str()) {
                call.kwargs.retain(|it| it.0 != "refresh");
                call.kwargs.push(("refresh".into(), Value::from(false).into()));
            }
            return self.all.call(&call);
        }
        if !name.starts_with("log.") {
            self.not_run.locked().insert(name.clone());
        }
        Ok("".into())
    }
}
