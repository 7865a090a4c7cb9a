//! A minion's own grains: facts about its host under Salt's names, and those that its operator set.

mod file;
mod machine;
pub(crate) mod network;
pub(crate) mod system;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::ensure;
use brine_common::config::Settings;
use brine_common::{accounts, settings};
use brine_wire::MinionId;
use brine_wire::value::{Map, Value, json};
use nix::sys::utsname::{UtsName, uname};
use nix::unistd::{Gid, Uid};

use self::machine::Machine;
use self::system::{PackageManager, Releases, Uname};
use crate::functions::which;

settings! {
    struct Configured {
        /// Grains to set. They replace those of the `grains` file and those of the host.
        grains: Map = Map::new(),
    }
}

/// Where the grains that an operator set come from.
#[derive(Debug, Clone)]
pub(crate) struct Static {
    /// The file that functions change.
    file: PathBuf,
    /// `DIR/grains` if it lies outside `root_dir`, where nothing may be written.
    read_only: Option<PathBuf>,
    setting: Map,
}

impl Static {
    pub(crate) fn read(settings: &Settings) -> anyhow::Result<Self> {
        let Configured { grains } = settings.section()?;
        let usual = settings.dir().join("grains");
        let (file, read_only) = match root_apart(settings) {
            Some(root) => (root.join("etc/brine/grains"), Some(usual)),
            None => (usual, None),
        };
        Ok(Self { file, read_only, setting: grains })
    }

    /// All grains as they are now. A grain of the file replaces a core grain whole, one of the
    /// setting replaces both, and `id` is always the minion's.
    pub(crate) fn load(&self, id: &MinionId) -> anyhow::Result<Map> {
        let mut grains = core();
        grains.insert("server_id", server_id(id).into());
        grains.extend(self.beneath()?);
        grains.extend(file::read(&self.file)?);
        grains.extend(self.setting.clone());
        grains.insert("id", id.as_str().into());
        Ok(grains)
    }

    /// Changes one grain of the file, with no other change in between. `change` is given the value
    /// that the files have, and leaves `None` to remove it. A change that would not show is refused.
    pub(crate) fn change<T>(
        &self,
        key: &str,
        change: impl FnOnce(&mut Option<Value>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        ensure!(key != "id", "the grain `id` is always the minion's id; change the `id` setting");
        ensure!(
            !self.setting.contains_key(key),
            "the `grains` setting has `{key}`, and overrides the grains file; change it there"
        );
        let beneath = self.beneath()?.remove(key);
        file::edit(&self.file, key, |value| {
            *value = value.take().or(beneath.clone());
            let outcome = change(value)?;
            if let Some(path) = &self.read_only {
                ensure!(
                    value.is_some() || beneath.is_none(),
                    "`{key}` is set in {}, which lies outside root_dir; remove it there",
                    path.display()
                );
            }
            Ok(outcome)
        })
    }

    fn beneath(&self) -> anyhow::Result<Map> {
        self.read_only.as_deref().map_or(Ok(Map::new()), file::read)
    }
}

/// `root_dir`, if it is set and the folder of the settings is not under it.
fn root_apart(settings: &Settings) -> Option<PathBuf> {
    let root = Path::new(settings.values().get("root_dir")?.as_str()?);
    let root = match root.strip_prefix("~") {
        Ok(rest) => env::home_dir()?.join(rest),
        Err(_) => settings.dir().join(root),
    };
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    (!real(settings.dir()).starts_with(real(&root))).then_some(root)
}

/// The grains of this host. It asks no name server, so it is quick even when the network is down.
/// A grain that cannot be found out is left out.
pub(crate) fn core() -> Map {
    let host = this_host();
    let text = |paths: &[&str]| host.text(paths).unwrap_or_default();
    let names = kernel_names();
    let [kernel, nodename, release, version, machine] =
        [UtsName::sysname, UtsName::nodename, UtsName::release, UtsName::version, UtsName::machine]
            .map(|part| part(&names).to_string_lossy());
    let releases = Releases {
        os_release: &text(&["etc/os-release", "usr/lib/os-release"]),
        lsb_release: &text(&["etc/lsb-release"]),
        centos_release: &text(&["etc/centos-release"]),
    };

    let mut grains = system::kernel(&Uname {
        kernel: &kernel,
        nodename: &nodename,
        release: &release,
        version: &version,
        machine: &machine,
    });
    grains.extend(system::distribution(&releases, &machine));
    system::amend(&mut grains, &text(&["etc/debian_version"]), package_architecture);
    grains.extend(system::processors(&text(&["proc/cpuinfo"])));
    grains.extend(system::memory(&text(&["proc/meminfo"])));
    let flags = grains["cpu_flags"].as_array();
    grains.extend(host.grains(flags.is_some_and(|flags| flags.contains(&"hypervisor".into()))));
    grains.extend(network::names(&nodename, &text(&["etc/hosts"])));
    grains.extend(network::addresses(&network::interfaces()));
    // Under systemd-resolved, /etc/resolv.conf names only the local stub.
    if let Some(text) = host.text(&["run/systemd/resolve/resolv.conf", "etc/resolv.conf"]) {
        grains.insert("dns", network::resolver(&text));
    }
    grains.extend(process());
    grains
}

/// This host's full name, from its host name and /etc/hosts. It is a minion's default id.
pub(crate) fn fqdn() -> String {
    let hosts = this_host().text(&["etc/hosts"]).unwrap_or_default();
    network::qualified(&kernel_names().nodename().to_string_lossy(), &hosts).to_owned()
}

/// The package manager is asked until it has answered once.
fn package_architecture(manager: PackageManager) -> Option<String> {
    static ANSWER: OnceLock<String> = OnceLock::new();
    if let Some(answer) = ANSWER.get() {
        return Some(answer.clone());
    }
    let (program, arguments): (_, &[_]) = match manager {
        PackageManager::Dpkg => ("dpkg", &["--print-architecture"]),
        PackageManager::Rpm => ("rpm", &["--eval", "%{_host_cpu}"]),
    };
    let output = Command::new(which(program.as_ref())?).args(arguments).output().ok()?;
    let answer = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
    Some(ANSWER.get_or_init(|| answer.trim().to_owned()).clone())
}

fn this_host() -> Machine<'static> {
    Machine(Path::new("/"))
}

fn kernel_names() -> UtsName {
    uname().expect("uname fails only for a bad pointer")
}

/// The same number as Salt gives this id, since databases are set up with it.
fn server_id(id: &MinionId) -> u32 {
    let [.., a, b, c, d]: [u8; 32] = <sha2::Sha256 as sha2::Digest>::digest(id.as_str()).into();
    u32::from_be_bytes([a, b, c, d]) & 0x7fff_ffff
}

/// The grains of the running program and its user.
fn process() -> Map {
    let (uid, gid) = (Uid::effective(), Gid::effective());
    let variable = |name| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let path = variable("PATH").unwrap_or_default();
    object(json!({
        "username": accounts::user_name(uid),
        "groupname": accounts::group_by_id(gid).ok().flatten().map_or(gid.to_string(), |group| group.name),
        "uid": uid.as_raw(),
        "gid": gid.as_raw(),
        "shell": variable("SHELL").as_deref().unwrap_or("/bin/sh"),
        "path": path,
        "systempath": path.split(':').collect::<Vec<_>>(),
        "brineversion": brine_common::RELEASE,
        // Formulas choose their syntax by these, so they name the Salt that Brine follows.
        "saltversion": "3008.4",
        "saltversioninfo": [3008, 4],
    }))
}

/// The entries of a `json!({...})`.
fn object(value: Value) -> Map {
    let Value::Object(entries) = value else { unreachable!("it is written as an object") };
    entries
}

#[cfg(test)]
mod tests {
    use std::fs;

    use brine_common::config::Role;

    use super::*;

    fn static_grains(folder: &Path, setting: &str) -> Static {
        fs::write(folder.join("minion"), setting).unwrap();
        Static::read(&Settings::load(Some(folder), Role::Minion).unwrap()).unwrap()
    }

    #[test]
    fn the_core_grains_describe_this_host() {
        let grains = core();
        assert_eq!(grains["kernel"], "Linux");
        assert_eq!(grains["fqdn"], fqdn());
        assert_eq!(grains["ip4_interfaces"]["lo"][0], "127.0.0.1");
        assert_eq!(grains["uid"], u64::from(Uid::effective().as_raw()));
        assert!(grains["num_cpus"].as_u64() > Some(0) && grains["mem_total"].as_u64() > Some(0));
    }

    #[test]
    fn the_setting_beats_the_file_which_beats_the_host_but_none_sets_the_id() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("grains"), "\u{feff}os: Mine\r\nrack: {row: 2}\r\nid: b")
            .unwrap();
        let grains = static_grains(folder.path(), "grains: {rack: {slot: 1}, id: c}");
        let grains = grains.load(&"a".parse().unwrap()).unwrap();
        let found = ["os", "rack", "id", "kernel"].map(|key| &grains[key]);
        assert_eq!(json!(found), json!(["Mine", {"slot": 1}, "a", "Linux"]));
    }

    #[test]
    fn the_file_is_read_at_each_load_and_a_broken_one_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let (grains, id) = (static_grains(folder.path(), ""), "a".parse().unwrap());
        assert!(!grains.load(&id).unwrap().contains_key("role"));
        let load = |text: &[u8]| {
            fs::write(folder.path().join("grains"), text).unwrap();
            grains.load(&id).map_err(|error| error.to_string())
        };
        assert_eq!(load(b"role: db").unwrap()["role"], "db");
        assert!(load(b"# none yet").is_ok());
        assert!(load(b"a: 1\na: 2").unwrap_err().contains("/grains, line 2"));
        assert!(load(b"- db").unwrap_err().contains("/grains: expected lines of"));
        assert!(load(b"city: Z\xfcrich").unwrap_err().contains("is not valid UTF-8"));
    }

    #[test]
    fn nothing_is_written_outside_root_dir() {
        let folder = tempfile::tempdir().unwrap();
        let usual = folder.path().join("grains");
        fs::write(&usual, "role: db\nrack: 1\n").unwrap();
        let grains = static_grains(folder.path(), "root_dir: jail");
        let set = |key, new| grains.change(key, |value| Ok(std::mem::replace(value, new)));
        assert_eq!(set("role", Some(json!("web"))).unwrap(), Some(json!("db")));
        assert!(set("rack", None).unwrap_err().to_string().contains("outside root_dir"));
        let all = grains.load(&"a".parse().unwrap()).unwrap();
        assert_eq!(json!([all["role"], all["rack"]]), json!(["web", 1]));
        assert_eq!(fs::read_to_string(usual).unwrap(), "role: db\nrack: 1\n");
        assert!(folder.path().join("jail/etc/brine/grains").exists());
    }
}
