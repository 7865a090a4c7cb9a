//! The minion's grains: facts about its host under Salt's names, plus those set by the operator.

mod custom;
mod file;
pub(crate) mod interfaces;
mod machine;
pub(crate) mod network;
mod programs;
pub(crate) mod routes;
mod software;
pub(crate) mod system;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use brine_runtime::config::Settings;
use brine_runtime::{accounts, settings};
use brine_wire::MinionId;
use brine_wire::value::{Map, Value, json};
use nix::sys::utsname::{UtsName, uname};
use nix::unistd::{Gid, Uid};

pub(crate) use self::custom::CustomGrains;
use self::machine::Machine;
use self::system::{PackageManager, ReleaseFiles, Uname};

settings! {
    struct GrainsSettings {
        /// Grains to set. They replace those of the `grains` file and those of the host.
        grains: Map = Map::new(),
        /// Merge the maps that several sources give for one grain, instead of taking the last.
        grains_deep_merge: bool = false,
    }
}

/// The sources of operator-defined grains.
#[derive(Debug, Clone)]
pub(crate) struct StaticGrains {
    /// The grains file that functions edit.
    file: PathBuf,
    /// The config directory's `grains` file, if it is outside `root_dir` and so must not be
    /// written.
    read_only: Option<PathBuf>,
    setting: Map,
    merges_deeply: bool,
    /// The `master` setting, as it is written.
    master: Value,
    data_dir: PathBuf,
}

impl StaticGrains {
    pub(crate) fn read(settings: &Settings, data_dir: &Path) -> anyhow::Result<Self> {
        let GrainsSettings { grains, grains_deep_merge: merges_deeply } = settings.section()?;
        let default_path = settings.dir().join("grains");
        let (file, read_only) = match separate_root(settings) {
            Some(root) => (root.join("etc/brine/grains"), Some(default_path)),
            None => (default_path, None),
        };
        let master = settings.values().get("master").filter(|it| !it.is_null());
        let master = master.cloned().unwrap_or("localhost".into());
        Ok(Self {
            file,
            read_only,
            setting: grains,
            merges_deeply,
            master,
            data_dir: data_dir.into(),
        })
    }

    /// Loads all grains, with the saved custom ones.
    pub(crate) fn load(&self, id: &MinionId) -> anyhow::Result<Map> {
        self.load_with(id, &self.custom()?.values)
    }

    pub(crate) fn custom(&self) -> anyhow::Result<CustomGrains> {
        CustomGrains::load(&self.data_dir)
    }

    pub(crate) fn save_custom(&self, custom: &CustomGrains) -> anyhow::Result<()> {
        custom.save(&self.data_dir)
    }

    /// Loads the core grains, `custom`, the file and the setting. A later one replaces whole values
    /// of an earlier one, except with `grains_deep_merge`. `id` is always the minion's id.
    pub(crate) fn load_with(&self, id: &MinionId, custom: &Map) -> anyhow::Result<Map> {
        let mut grains = core(&self.data_dir);
        grains.insert("server_id", server_id(id).into());
        grains.insert("master", self.master.clone());
        let files = [self.read_only_grains()?, file::read(&self.file)?].into_iter().flatten();
        for source in [custom.clone(), files.collect(), self.setting.clone()] {
            for (name, value) in source {
                match grains.get_mut(name.as_str()).filter(|_| self.merges_deeply) {
                    Some(earlier) => brine_sls::data::merge(earlier, value),
                    None => _ = grains.insert(name, value),
                }
            }
        }
        grains.insert("id", id.as_str().into());
        Ok(grains)
    }

    /// Edits one grain in the file under a lock. `change` receives the value from the files, and
    /// sets it to `None` to remove it. Fails if another source would override the change.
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
        let inherited = self.read_only_grains()?.remove(key);
        file::edit(&self.file, key, |value| {
            *value = value.take().or(inherited.clone());
            let outcome = change(value)?;
            if let Some(path) = &self.read_only {
                ensure!(
                    value.is_some() || inherited.is_none(),
                    "`{key}` is set in {}, which is outside root_dir; remove it there",
                    path.display()
                );
            }
            Ok(outcome)
        })
    }

    fn read_only_grains(&self) -> anyhow::Result<Map> {
        self.read_only.as_deref().map_or(Ok(Map::new()), file::read)
    }
}

/// Returns `root_dir`, if it is set and the config directory is outside it.
pub(crate) fn separate_root(settings: &Settings) -> Option<PathBuf> {
    let root = Path::new(settings.values().get("root_dir")?.as_str()?);
    let root = match root.strip_prefix("~") {
        Ok(rest) => env::home_dir()?.join(rest),
        Err(_) => settings.dir().join(root),
    };
    let canonical = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    (!canonical(settings.dir()).starts_with(canonical(&root))).then_some(root)
}

/// Returns the host's core grains, omitting any that cannot be determined. Makes no DNS queries, so
/// it is fast even when the network is down.
fn core(data_dir: &Path) -> Map {
    let host = this_host();
    let text = |paths: &[&str]| host.text(paths).unwrap_or_default();
    let names = kernel_names();
    let [kernel, nodename, release, version, machine] =
        [UtsName::sysname, UtsName::nodename, UtsName::release, UtsName::version, UtsName::machine]
            .map(|part| part(&names).to_string_lossy());
    let releases = ReleaseFiles {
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
    system::add_packaging_grains(&mut grains, &text(&["etc/debian_version"]), |manager| {
        package_architecture(manager, data_dir)
    });
    grains.extend(system::processors(&text(&["proc/cpuinfo"])));
    grains.extend(system::memory(&text(&["proc/meminfo"])));
    let flags = grains["cpu_flags"].as_array();
    grains.extend(host.grains(flags.is_some_and(|flags| flags.contains(&"hypervisor".into()))));
    let (hosts, interfaces) = (text(&["etc/hosts"]), interfaces::list().unwrap_or_default());
    let default_routes = routes::defaults();
    grains.extend(network::names(&nodename, &hosts));
    grains.extend(network::addresses(&interfaces));
    grains.extend(network::named_addresses(&nodename, &hosts, &interfaces, &default_routes));
    grains.extend(routes::grains(&default_routes));
    // Under systemd-resolved, /etc/resolv.conf names only the local stub.
    if let Some(text) = host.text(&["run/systemd/resolve/resolv.conf", "etc/resolv.conf"]) {
        grains.insert("dns", network::resolver(&text));
    }
    grains.extend(process());
    grains.extend(software::grains(host));
    grains.extend(software::systemd(host, data_dir).map(|grain| ("systemd", grain)));
    grains
}

/// Returns the host's fully qualified name, from its host name and /etc/hosts. This is the default
/// minion id.
pub(crate) fn fqdn() -> String {
    let hosts = this_host().text(&["etc/hosts"]).unwrap_or_default();
    network::qualified(&kernel_names().nodename().to_string_lossy(), &hosts).to_owned()
}

fn package_architecture(manager: PackageManager, data_dir: &Path) -> Option<String> {
    let (program, arguments): (_, &[_]) = match manager {
        PackageManager::Dpkg => ("dpkg", &["--print-architecture"]),
        PackageManager::Rpm => ("rpm", &["--eval", "%{_host_cpu}"]),
    };
    Some(programs::output(data_dir, program, arguments)?.trim().into())
}

fn this_host() -> Machine<'static> {
    Machine(Path::new("/"))
}

fn kernel_names() -> UtsName {
    uname().expect("uname fails only for a bad pointer")
}

/// Computes the same `server_id` as Salt, since databases are configured with it.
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
        "brineversion": brine_runtime::RELEASE,
        // Formulas choose their syntax by these, so they give the Salt version that Brine is
        // compatible with.
        "saltversion": "3008.4",
        "saltversioninfo": [3008, 4],
    }))
}

/// Unwraps a `json!({...})` into its map.
fn object(value: Value) -> Map {
    let Value::Object(entries) = value else { unreachable!("it is written as an object") };
    entries
}

#[cfg(test)]
mod tests {
    use std::fs;

    use brine_runtime::config::Role;

    use super::*;

    fn static_grains(dir: &Path, setting: &str) -> StaticGrains {
        fs::write(dir.join("minion"), setting).unwrap();
        StaticGrains::read(&Settings::load(Some(dir), Role::Minion).unwrap(), dir).unwrap()
    }

    #[test]
    fn the_core_grains_describe_this_host() {
        let grains = core(tempfile::tempdir().unwrap().path());
        assert_eq!(grains["kernel"], "Linux");
        assert_eq!(grains["fqdn"], fqdn());
        assert_eq!(grains["ip4_interfaces"]["lo"][0], "127.0.0.1");
        assert_eq!(grains["uid"], u64::from(Uid::effective().as_raw()));
        assert!(grains["num_cpus"].as_u64() > Some(0) && grains["mem_total"].as_u64() > Some(0));
    }

    #[test]
    fn the_setting_beats_the_file_which_beats_the_host_but_none_sets_the_id() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("grains"), "\u{feff}os: Mine\r\nrack: {row: 2}\r\nid: b")
            .unwrap();
        let grains = static_grains(dir.path(), "grains: {rack: {slot: 1}, id: c}");
        let grains = grains.load(&"a".parse().unwrap()).unwrap();
        let found = ["os", "rack", "id", "kernel"].map(|key| &grains[key]);
        assert_eq!(json!(found), json!(["Mine", {"slot": 1}, "a", "Linux"]));
    }

    #[test]
    fn the_file_is_read_at_each_load_and_a_broken_one_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let (grains, id) = (static_grains(dir.path(), ""), "a".parse().unwrap());
        assert!(!grains.load(&id).unwrap().contains_key("role"));
        let load = |text: &[u8]| {
            fs::write(dir.path().join("grains"), text).unwrap();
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
        let dir = tempfile::tempdir().unwrap();
        let default_path = dir.path().join("grains");
        fs::write(&default_path, "role: db\nrack: 1\n").unwrap();
        let grains = static_grains(dir.path(), "root_dir: jail");
        let set = |key, new| grains.change(key, |value| Ok(std::mem::replace(value, new)));
        assert_eq!(set("role", Some(json!("web"))).unwrap(), Some(json!("db")));
        assert!(set("rack", None).unwrap_err().to_string().contains("outside root_dir"));
        let all = grains.load(&"a".parse().unwrap()).unwrap();
        assert_eq!(json!([all["role"], all["rack"]]), json!(["web", 1]));
        assert_eq!(fs::read_to_string(default_path).unwrap(), "role: db\nrack: 1\n");
        assert!(dir.path().join("jail/etc/brine/grains").exists());
    }
}
