//! Which calls `state.check` makes, and the record of those that it does not.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use brine_matchers::Pattern;
use brine_runtime::locked::Locked;
use brine_wire::Call;
use brine_wire::value::Value;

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

/// The calls that a check has not made.
#[derive(Default)]
pub struct Withheld {
    pub(crate) names: Mutex<BTreeSet<String>>,
    /// How many were calls of Python or from it.
    python_calls: AtomicUsize,
}

impl Withheld {
    /// The call to make when Python calls a built-in function. Without one, the name is recorded.
    pub fn allowed(&self, call: &Call) -> Option<Call> {
        let is_allowed = is_read_only(call) || call.function.starts_with("log.");
        if !is_allowed {
            self.add_python(&call.function);
        }
        is_allowed.then(|| without_refresh(call))
    }

    /// Records a call of Python, or from it.
    pub fn add_python(&self, name: &str) {
        self.names.locked().insert(name.into());
        self.python_calls.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn python_calls(&self) -> usize {
        self.python_calls.load(Ordering::Relaxed)
    }
}

/// Whether a call of a built-in function is known to change nothing.
pub fn is_read_only(call: &Call) -> bool {
    let is_listed = READ_ONLY_FUNCTIONS
        .split_whitespace()
        .any(|glob| matches!(Pattern::glob(glob).matches(&call.function), Ok(true)));
    let deletes = call.function == "file.find"
        && (call.kwargs.iter().any(|it| it.0 == "delete" || it.0 == "args")
            || call.args.iter().any(|it| it.value == "delete"));
    is_listed && !deletes
}

pub(crate) fn without_refresh(call: &Call) -> Call {
    let mut call = call.clone();
    if ["pkg.latest_version", "pkg.available_version"].contains(&call.function.as_str()) {
        call.kwargs.retain(|it| it.0 != "refresh");
        call.kwargs.push(("refresh".into(), Value::from(false).into()));
    }
    call
}
