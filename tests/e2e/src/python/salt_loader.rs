//! Functions and states that Brine lacks, run by the Salt that is installed in the worker's Python.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use brine_harness::{Outcome, Site, program, require, spawn_tied, wait_until, write_tree};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use serde_json::{Value, json};
use tempfile::TempDir;

const NOBODY: u32 = 65534;

/// Gives the site's minion a Python that has Salt.
fn with_salt(mut site: Site) -> Option<Site> {
    let python = program("brine").parent()?.with_file_name("salt").join("bin/python");
    require!(python.exists(), "Salt, which tests/install-salt installs");
    site.minion.configure(json!({"python": python}));
    Some(site)
}

#[track_caller]
fn answer(site: &Site, arguments: &[&str]) -> Value {
    site.call(&[&["--out=json"], arguments].concat()).ok().json()["local"].take()
}

/// A PostgreSQL server on loopback, whose superuser is `admin`.
struct Postgres {
    server: Child,
    address: SocketAddr,
    programs: PathBuf,
    _dir: TempDir,
}

impl Postgres {
    fn start(address: SocketAddr) -> Option<Self> {
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let programs =
            versions.map(|it| it.path().join("bin")).find(|it| it.join("initdb").exists());
        require!(programs.is_some(), "postgresql");
        let (programs, dir) = (programs?, tempfile::tempdir().unwrap());
        // The server refuses to run as root.
        let user = Uid::effective().is_root().then_some(NOBODY);
        chown(dir.path(), user, user).unwrap();
        let command = |name: &str| {
            let mut command = Command::new(programs.join(name));
            command.current_dir(dir.path()).args(["-D", "data"]);
            if let Some(id) = user {
                command.uid(id).gid(id);
            }
            command
        };
        let options = ["--username=admin", "--auth=trust", "--no-sync", "--no-locale"];
        Outcome::of(command("initdb").args(options)).ok();
        let mut server = command("postgres");
        server.args(["-F", "-k", "", "-h", &address.ip().to_string()]);
        server.args(["-p", &address.port().to_string()]).stderr(Stdio::null());
        fs::write(dir.path().join("data/pg_hba.conf"), "host all admin 127.0.0.0/8 trust\n")
            .unwrap();
        let postgres = Self { server: spawn_tied(server), address, programs, _dir: dir };
        wait_until("PostgreSQL", || postgres.query("select 1") == "1");
        Some(postgres)
    }

    fn query(&self, sql: &str) -> String {
        let url = format!("postgresql://admin@{}/postgres", self.address);
        let mut psql = Command::new(self.programs.join("psql"));
        Outcome::of(psql.args(["-XAtc", sql, &url])).stdout.trim().to_owned()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike SIGKILL, this lets it remove its shared memory.
        let _ = kill(Pid::from_raw(self.server.id() as i32), Signal::SIGQUIT);
        let _ = self.server.wait();
    }
}

#[test]
fn postgres_user_manages_a_role_of_a_real_server() {
    let Some(site) = with_salt(Site::masterless()) else { return };
    let Some(postgres) = Postgres::start(site.fleet.free_address()) else { return };
    site.set_pillar(&json!({
        "postgres.host": postgres.address.ip().to_string(),
        "postgres.port": postgres.address.port(),
        "postgres.user": "admin",
        "postgres.bins_dir": postgres.programs,
    }));
    let role = || postgres.query("select rolcreatedb from pg_roles where rolname = 'app'");
    let present = "app: {postgres_user.present: [createdb: true]}";

    site.apply(present, &["test=True"]).assert_summary("app:would");
    assert_eq!(role(), "");
    site.apply(present, &[]).assert_summary("app:changed");
    assert_eq!(role(), "t");
    site.apply(present, &[]).assert_summary("app:ok");
    assert_eq!(answer(&site, &["postgres.user_exists", "app"]), true);
    site.apply("app: postgres_user.absent", &[]).assert_summary("app:changed");
    assert_eq!(role(), "");
}

const EXTENSION_STATE: &str = r#"
import os

__virtualname__ = "banner"

def __virtual__():
    if os.path.exists(os.path.join(__pillar__["root"], "installed")):
        return __virtualname__
    return False, "the banner program is not installed"

def written(name, source):
    text = __salt__["cp.get_template"](source, "", saltenv=__env__)
    with open(text) as rendered:
        contents = rendered.read() + __salt__["tree.word"]()
    # Only Salt's function takes this keyword.
    __salt__["file.remove"](text, quietly=True)
    return __states__["file.managed"](name, contents=contents)

def mod_watch(name, **kwargs):
    return {"name": name, "result": True, "changes": {"watched": kwargs["sfun"]}, "comment": ""}
"#;

/// Installs a Salt extension in `directory`, as pip would.
fn install_extension(directory: &Path) {
    let files = [
        ("banners/__init__.py", ""),
        ("banners/states/banner_mod.py", EXTENSION_STATE),
        ("banners-1.dist-info/METADATA", "Name: banners\nVersion: 1\n"),
        ("banners-1.dist-info/entry_points.txt", "[salt.loader]\nbanners = banners\n"),
    ];
    write_tree(directory, files);
}

#[test]
fn an_extensions_state_uses_the_runs_files_and_pillar_and_brines_states() {
    let Some(mut site) = with_salt(Site::with_master()) else { return };
    let packages = site.fleet.dir().join("packages");
    let python = site.minion.setting("python");
    let script = format!("#!/bin/sh\nPYTHONPATH={} exec {python} \"$@\"\n", packages.display());
    let python = site.fleet.write("python", script);
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
    site.minion.configure(json!({"python": python}));
    site.set_pillar(&json!({"who": "world"}));
    site.set_files(&[
        ("banner.j2", "{% from 'lib/words.j2' import hello %}{{ hello }} {{ pillar.who }}"),
        ("lib/words.j2", "{% set hello = 'hello' %}"),
        ("_modules/tree.py", "def word():\n    return '!'\n"),
    ]);
    let sls = "
program: {file.managed: [name: @ROOT@/installed, contents: '{{ pillar.who }}']}
banner: {banner.written: [name: @ROOT@/banner, source: 'salt://banner.j2', watch: [program]]}";
    let check = |sls: &str| {
        site.fleet.write("states/other.sls", sls);
        site.call(&["--out=json", "state.check"])
    };

    check("it: {banner.written: [source: x]}").fails(1, "banner.written");
    install_extension(&packages);
    let report = check("it: {banner.written: [source: x]}").ok().json()["local"].take();
    assert!(report["salt_loader"].to_string().contains("banner.written"), "{report}");
    assert!(report.to_string().contains("the banner program is not installed"), "{report}");
    check("it: {banner.written: [source: x, colour: red]}").fails(1, "colour");

    site.apply(sls, &[]).assert_summary("program:changed banner:changed");
    assert_eq!(site.read("banner").unwrap().trim(), "hello world!");
    site.apply(sls, &[]).assert_summary("program:ok banner:ok");
    fs::write(site.root.join("installed"), "other").unwrap();
    let run = site.apply(sls, &[]).assert_summary("program:changed banner:changed");
    assert_eq!(run.result("banner")["changes"], json!({"watched": "written"}));
    site.set_pillar(&json!({"who": "again"}));
    site.apply(sls, &["test=True"]).assert_summary("program:would banner:would");
    assert_eq!(site.read("banner").unwrap().trim(), "hello world!");
}

const PROBE: &str = r#"
import re
import sys

def loaded(*names):
    found = [name for name in names if name in __salt__ or name in __utils__]
    modules = [name.split(".")[4] for name in sys.modules if re.match(r"salt\.loaded\.int(\.\w+){2}", name)]
    return {"found": found, "salt": "salt" in sys.modules, "modules": modules}

def file(url):
    import salt.fileclient
    with salt.fileclient.get_file_client(__opts__) as client:
        return client.get_url(url, None).decode()

def master():
    import salt.channel.client
    salt.channel.client.ReqChannel.factory({})

def directory():
    import salt.syspaths
    return salt.syspaths.CONFIG_DIR
"#;

#[test]
fn a_wrong_name_imports_nothing_and_salts_daemons_are_out_of_reach() {
    let Some(mut site) = with_salt(Site::masterless()) else { return };
    site.set_files(&[("_modules/probe.py", PROBE), ("motd", "welcome")]);
    site.call(&["saltutil.sync_modules"]).ok();

    let wrong = ["probe.loaded", "postgress.version", "postgres.verzion", "pkg.instal"];
    assert_eq!(answer(&site, &wrong), json!({"found": [], "salt": false, "modules": []}));
    let right = json!({"found": ["ps.boot_time"], "salt": true, "modules": ["ps"]});
    assert_eq!(answer(&site, &["probe.loaded", "ps.boot_time"]), right);
    // Brine has the module `test`, but not this function.
    assert_eq!(answer(&site, &["test.collatz", "4"])[0], json!([4, 2.0]));

    site.call(&["test.collatz"]).fails(1, "invalid arguments to test.collatz");
    // This state writes its file with `state.single`.
    let key = "key: {x509.private_key_managed: [name: @ROOT@/key, algo: ec]}";
    site.apply(key, &["test=True"]).assert_summary("key:would");
    assert_eq!(site.read("key"), None);
    site.apply(key, &[]).assert_summary("key:changed");
    assert!(site.read("key").unwrap().contains("PRIVATE KEY"));

    assert_eq!(answer(&site, &["probe.file", "salt://motd"]), "welcome");
    let directory = answer(&site, &["probe.directory"]);
    assert!(Path::new(directory.as_str().unwrap()).starts_with(site.minion.dir()), "{directory}");
    for name in ["probe.master", "minion.list", "state.clear_cache"] {
        site.call(&[name]).fails(1, "only with Salt's own minion or master");
    }
    site.minion.configure(json!({"disable_modules": ["ps"]}));
    site.call(&["ps.boot_time"]).fails(1, "ps");
}

#[test]
fn a_reused_worker_gives_salts_modules_the_pillar_of_each_job() {
    let Some(mut site) = with_salt(Site::with_master()) else { return };
    site.set_files(&[("map.jinja", "{% set who = pillar.get('who', 'nobody') %}")]);
    site.minion.start();
    let master = site.master.as_ref().unwrap();
    let call = [Site::ID, "jinja.load_map", "map.jinja", "who"];
    wait_until("the minion", || master.brine(&[Site::ID, "test.ping"]).stdout.contains("True"));
    for (pillar, who) in [(json!({"who": "first"}), "first"), (json!({}), "nobody")] {
        site.set_pillar(&pillar);
        master.job(&[Site::ID, "saltutil.refresh_pillar"]);
        assert_eq!(master.job(&call)[Site::ID], who);
    }
}

#[test]
fn salt_is_found_in_a_virtualenv_that_was_incomplete_at_the_first_call() {
    let Some(mut site) = with_salt(Site::masterless()) else { return };
    let (real, own) =
        (program("brine").parent().unwrap().with_file_name("salt"), site.root.clone());
    fs::create_dir_all(own.join("bin")).unwrap();
    symlink(real.join("bin/python").canonicalize().unwrap(), own.join("bin/python")).unwrap();
    symlink(real.join("lib"), own.join("lib")).unwrap();
    site.minion.configure(json!({"python": own.join("bin/python")}));
    site.call(&["ps.num_cpus"]).fails(1, "'ps.num_cpus' is not available");
    fs::copy(real.join("pyvenv.cfg"), own.join("pyvenv.cfg")).unwrap();
    assert!(answer(&site, &["ps.num_cpus"]).as_u64() > Some(0));
}
