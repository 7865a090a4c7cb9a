//! The hosts of a roster, against a real `sshd` that each test starts on loopback.

mod servers;
mod states;

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use brine_harness::{Fleet, Master, Minion, Outcome, require, spawn_tied, wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use serde_json::{Value, json};

const SSHD: &str = "/usr/sbin/sshd";

pub(crate) const SECRET: &str = r#"hunter2 $(x) \n '" "#;

/// A fake `sudo`, since a test cannot set up the real one. It records the requested user.
const SUDO: &str = "#!/bin/sh\n[ \"$1 $2 $3\" = '-n -H -u' ] || exit 1\n\
    export BECAME=$4; shift 4; exec \"$@\"\n";

/// An `sshd` that admits the user running the tests, with the private key `key`.
pub(crate) struct Sshd {
    dir: PathBuf,
    pub(crate) address: SocketAddr,
    process: Child,
}

fn keygen(path: &Path, passphrase: &str) -> String {
    let mut keygen = Command::new("ssh-keygen");
    Outcome::of(keygen.args(["-q", "-t", "ed25519", "-a1", "-N", passphrase, "-f"]).arg(path)).ok();
    fs::read_to_string(path.with_extension("pub")).unwrap()
}

impl Sshd {
    pub(crate) fn start(fleet: &Fleet) -> Option<Self> {
        Self::with_option(fleet, "MaxStartups=100")
    }

    fn with_option(fleet: &Fleet, option: &str) -> Option<Self> {
        let mut command = Command::new(SSHD);
        command.args(["-o", option]);
        Self::start_with(fleet, command)
    }

    /// `command` must end with the path of `sshd`, or with options that override its configuration
    /// file.
    fn start_with(fleet: &Fleet, mut command: Command) -> Option<Self> {
        require!(Path::new(SSHD).exists(), "OpenSSH's server");
        require!(Command::new("ssh").arg("-V").output().is_ok(), "OpenSSH's client");
        if Uid::effective().is_root() {
            fs::create_dir_all("/run/sshd").unwrap();
        }
        let (dir, address) = (fleet.dir().to_owned(), fleet.free_address());
        let host_key = keygen(&dir.join("host_key"), "");
        fleet.write("known_hosts", format!("[{}]:{} {host_key}", address.ip(), address.port()));
        fleet
            .write("admitted", keygen(&dir.join("key"), "") + &keygen(&dir.join("locked"), SECRET));
        fs::set_permissions(fleet.write("sudo", SUDO), fs::Permissions::from_mode(0o755)).unwrap();
        let at = dir.display();
        // The login prints noise, as many do, and runs none of the user's startup files.
        let config = format!(
            "ListenAddress {address}\nHostKey {at}/host_key\nAuthorizedKeysFile {at}/admitted\n\
             PidFile none\nStrictModes no\nUsePAM no\nPermitRootLogin yes\nPermitUserRC no\n\
             SetEnv HOME={at} ON_HOST=yes PATH={at}:/usr/sbin:/usr/bin:/bin\n\
             ForceCommand case $SSH_ORIGINAL_COMMAND in git-*) eval \"exec $SSH_ORIGINAL_COMMAND\";; esac; \
             printf Welcome; printf Beware >&2; exec $SSH_ORIGINAL_COMMAND\n"
        );
        command
            .arg("-Df")
            .arg(fleet.write("sshd_config", config))
            .arg("-E")
            .arg(dir.join("sshd.log"));
        let process = spawn_tied(command);
        wait_until("sshd to listen", || TcpStream::connect(address).is_ok());
        Some(Self { dir, address, process })
    }

    /// A roster entry for this server, with the extra fields in `more`.
    pub(crate) fn entry(&self, more: Value) -> Value {
        let mut entry = json!({
            "host": self.address.ip(), "port": self.address.port(), "priv": "key",
            "identities_only": true, "ssh_options": [self.known_hosts("known_hosts")],
        });
        entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        entry
    }

    pub(crate) fn known_hosts(&self, name: &str) -> String {
        format!("UserKnownHostsFile={}", self.dir.join(name).display())
    }

    fn logins(&self) -> usize {
        fs::read_to_string(self.dir.join("sshd.log")).unwrap().matches("Accepted ").count()
    }

    /// Closes every connection, which also ends the client process that kept it open.
    fn close_connections(&self) {
        let mut pids = children(self.process.id());
        pids.extend(pids.clone().into_iter().flat_map(children));
        pids.into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL));
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.close_connections();
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn children(parent: u32) -> Vec<u32> {
    let status = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    processes().filter(|pid| status(pid).contains(&format!("\nPPid:\t{parent}\n"))).collect()
}

fn wait_for_exit(pid: &str) {
    let stat = format!("/proc/{}/stat", pid.trim().parse::<u32>().unwrap());
    wait_until("the command's child to end", || {
        fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z "))
    });
}

fn settings(fleet: &Fleet, roster: &Value) -> Value {
    json!({"resource_sources": {"ssh": {"roster": fleet.write("roster", roster.to_string())}}})
}

fn start(fleet: &Fleet, roster: Value) -> (Master, Minion) {
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], settings(fleet, &roster));
    master.wait_for_count(json!({"ssh": roster.as_object().unwrap().len()}));
    (master, minion)
}

fn wait_for_core_grains(master: &Master, id: &str) -> Value {
    master.wait_for_answer(&["resource.show_grains", "ssh", id], |all| all["kernel"] == "Linux")
}

fn call(minion: &Minion, id: &str, words: &[&str]) -> Outcome {
    minion.call(&[&["--out=json", "-r", "--tgt", id], words].concat())
}

#[test]
fn a_host_has_its_core_grains_on_the_master_and_one_connection_even_under_a_long_root_dir() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let roster = json!({"web": sshd.entry(json!({"grains": {"role": "www", "domain": "mine"}}))});
    let mut settings = settings(&fleet, &roster);
    settings["root_dir"] = json!(fleet.dir().join("long %h ".repeat(25)));
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], settings);

    let (grains, own) = (wait_for_core_grains(&master, "web"), minion.answer(&["grains.items"]));
    for name in ["os", "os_family", "osrelease", "kernelrelease", "num_cpus", "mem_total", "fqdn"] {
        assert_eq!(grains[name], own[name], "{name}");
    }
    assert_eq!([&grains["role"], &grains["domain"]], ["www", "mine"]);
    assert_eq!(master.preview(&["-C", "G@kernel:Linux and G@role:www"]), ["web"]);
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));
    assert_eq!(master.job(&["web", "cmd.run", "echo $ON_HOST"]), json!({"web": "yes"}));
    assert_eq!(call(&minion, "web", &["grains.get", "kernel"]).ok().json()["local"], "Linux");
    assert_eq!(call(&minion, "web", &["test.ping"]).ok().json()["local"], true);
    master.brine(&["web", "test.echo", "a"]).fails(1, "not available for resources of type ssh");
    assert_eq!(sshd.logins(), 1);

    sshd.close_connections();
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));
    assert_eq!(sshd.logins(), 2);
}

#[test]
fn a_command_gives_the_same_result_on_a_host_as_on_a_minion() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let minion =
        fleet.prepare_minion("a", &[], settings(&fleet, &json!({"h": sshd.entry(json!({}))})));
    let odd = r#"it's "$HOME" `id` \t %s é"#;
    let (env, stdin) = (format!("env={}", json!({"A": odd, "B": 1})), format!(r"stdin={odd}\n2"));
    let large = format!("stdin={}", "x".repeat(100_000));
    let cases: &[(&[&str], Value)] = &[
        (&["cmd.run", "echo 1; echo 2 >&2; echo 3; exit 255"], json!("1\n2\n3")),
        (&["cmd.shell", "pwd; umask", "cwd=/usr", "umask=027"], json!("/usr\n0027")),
        (
            &["cmd.run_stdout", r#"printf '%s\n' "$A$B$LC_TIME"; ls /absent"#, &env],
            json!(format!("{odd}1C")),
        ),
        (&["cmd.run", "cat", &stdin], json!(format!("{odd}\n2"))),
        (&["cmd.run", "cat; echo", "rstrip=False"], json!("\n")),
        (&["cmd.run", "wc -c", &large], json!("100000")),
        (&["cmd.run", "echo $0 'a  b' ;", "python_shell=False"], json!("$0 a  b ;")),
        (
            &["cmd.run", "echo $0 ${HOME-none}", "shell=/bin/sh", "clean_env=True"],
            json!("/bin/sh none"),
        ),
        (&["cmd.run", "echo ${PATH%%:*}", "prepend_path=/x y"], json!("/x y")),
        (&["cmd.retcode", "exit 7"], json!(7)),
        (&["cmd.retcode", "exit 7", "success_retcodes=[7]"], json!(0)),
        (
            &["cmd.run_all", "echo 1; printf 2 >&2; exit 3"],
            json!({"retcode": 3, "stdout": "1", "stderr": "2"}),
        ),
        (&["cmd.run_all", "true", "bg=True"], json!({"retcode": null, "stdout": "", "stderr": ""})),
        (&["cmd.which", "/bin/sh"], json!("/bin/sh")),
        (&["cmd.which", "absent; id"], json!(null)),
    ];
    for (words, expected) in cases {
        let words = [&["--retcode-passthrough"], *words].concat();
        let [there, here] = ["h", "a"].map(|id| call(&minion, id, &words));
        for outcome in [&there, &here] {
            let mut answer = outcome.json()["local"].take();
            let pid = answer.as_object_mut().and_then(|all| all.shift_remove("pid"));
            assert!(pid.is_none_or(|pid| pid.as_u64() > Some(1)));
            assert_eq!((&answer, outcome.code), (expected, here.code), "{:?}", &words[..3]);
        }
    }
    let answer = call(&minion, "h", &["cmd.run_all", "echo $$"]).ok().json();
    assert_eq!(answer["local"]["stdout"], answer["local"]["pid"].to_string());
    let path = call(&minion, "h", &["cmd.which", "sudo"]).ok().json();
    assert_eq!(path["local"], json!(fleet.dir().join("sudo")));
    for id in ["h", "a"] {
        call(&minion, id, &["cmd.run", "id", "cwd=/absent"]).fails(1, "`cwd` must be the absolute");
        call(&minion, id, &["cmd.run", "absent", "python_shell=False"]).fails(1, "cannot run");
        call(&minion, id, &["cmd.run", "id", "timout=1"]).fails(1, "did you mean `timeout`?");
        call(&minion, id, &["cmd.run", "yes"]).fails(1, "the limit of 64 MiB");
    }
}

#[test]
fn a_timeout_or_a_killed_job_ends_the_commands_group_and_a_daemon_is_not_waited_for() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let (master, _minion) = start(&fleet, json!({"h": sshd.entry(json!({}))}));
    let late = ["--static", "--out=json", "h", "cmd.run", "sleep 600 & echo $!; wait", "timeout=3"];
    let answer = master.brine(&late).fails(1, "Timed out after 3 seconds").json();
    wait_for_exit(answer["h"].as_str().unwrap().lines().last().unwrap());

    let started = master.brine(&["--async", "h", "cmd.run", "sleep 600 & echo $! >pid; wait"]).ok();
    let pid = wait_for("the command to start", || {
        fs::read_to_string(fleet.dir().join("pid")).ok().filter(|pid| pid.ends_with('\n'))
    });
    master.job(&["a", "saltutil.kill_job", started.stdout.split_whitespace().last().unwrap()]);
    wait_for_exit(&pid);

    let daemon = master.job(&["h", "cmd.run", "sleep 600 & echo $!"])["h"].take();
    kill(Pid::from_raw(daemon.as_str().unwrap().parse().unwrap()), Signal::SIGKILL).unwrap();
}

#[test]
fn a_host_with_an_unknown_or_changed_key_is_refused() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let other = keygen(&fleet.dir().join("other"), "");
    fleet.write("stale", format!("[{}]:{} {other}", sshd.address.ip(), sshd.address.port()));
    let trusting = |file| [sshd.known_hosts(file), "StrictHostKeyChecking=accept-new".into()];
    let roster = json!({
        "unknown": sshd.entry(json!({"ssh_options": sshd.known_hosts("empty")})),
        "changed": sshd.entry(json!({"ssh_options": trusting("stale")})),
        "new": sshd.entry(json!({"ssh_options": trusting("learnt")})),
    });
    let minion = fleet.prepare_minion("a", &[], settings(&fleet, &roster));
    call(&minion, "unknown", &["test.ping"]).fails(1, "Host key verification failed");
    call(&minion, "changed", &["test.ping"]).fails(1, "Host key verification failed");
    assert_eq!(sshd.logins(), 0);
    call(&minion, "new", &["test.ping"]).ok();
    assert!(fleet.dir().join("learnt").exists());
}

#[test]
fn an_unreachable_host_blocks_no_other_and_stays_registered_with_its_grains() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let silent = TcpListener::bind(fleet.free_address()).unwrap();
    let port = silent.local_addr().unwrap().port();
    let (master, mut minion) = start(
        &fleet,
        json!({
            "good": sshd.entry(json!({})),
            "refusing": sshd.entry(json!({"port": fleet.free_address().port(), "grains": {"a": 1}})),
            "mute": sshd.entry(json!({"port": port, "timeout": 0.5})),
            "stuck": sshd.entry(json!({"port": port, "timeout": 3600})),
        }),
    );
    wait_for_core_grains(&master, "good");
    assert_eq!(master.preview(&["-G", "a:1"]), ["refusing"]);
    master.brine(&["--async", "stuck", "test.ping"]).ok();
    let pinged = master.brine(&["--static", "--out=json", "-L", "good,refusing,mute", "test.ping"]);
    let pinged = pinged.fails(1, "Connection refused").fails(1, "did not answer in 0.5 s");
    assert_eq!(pinged.json()["good"], true);

    drop((sshd, silent));
    minion.restart();
    minion.wait_for_log("cannot get the core grains of good");
    wait_until("a refresh", || master.run(&["resource.refresh", "minion=a"]).code == 0);
    assert_eq!(master.preview(&["-C", "T@ssh and G@kernel:Linux"]), ["good"]);
    assert_eq!(master.answer(&["resource.count"]), json!({"ssh": 4}));
}

#[test]
fn the_grains_of_a_slow_host_are_registered_later() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let listener = Pid::from_raw(sshd.process.id() as i32);
    kill(listener, Signal::SIGSTOP).unwrap();
    let (master, _minion) = start(&fleet, json!({"h": sshd.entry(json!({"timeout": 600}))}));
    assert_eq!(master.answer(&["resource.show_grains", "ssh", "h"]), json!({"resource_id": "h"}));
    kill(listener, Signal::SIGCONT).unwrap();
    wait_for_core_grains(&master, "h");
}

#[test]
fn hosts_run_concurrently_up_to_the_limit() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let roster = (0..6).map(|n| (format!("h{n}"), sshd.entry(json!({})))).collect();
    let mut settings = settings(&fleet, &roster);
    settings["resource_sources"]["ssh"]["ssh_concurrency"] = json!(2);
    let minion = fleet.prepare_minion("a", &[], settings);
    let meet = "echo + >>tally; until [ $(grep -c + tally) -ge 2 ]; do sleep 0.05; done; \
                sleep 0.3; echo - >>tally";
    call(&minion, "h*", &["cmd.run", meet, "timeout=80"]).ok();
    let tally = fs::read_to_string(fleet.dir().join("tally")).unwrap();
    let running = tally.lines().scan(0, |running, step| {
        *running += if step == "+" { 1 } else { -1 };
        Some(*running)
    });
    assert_eq!((running.max(), tally.lines().count()), (Some(2), 12));
}

#[test]
fn sudo_and_runas_choose_the_user() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let roster = json!({
        "plain": sshd.entry(json!({})),
        "root": sshd.entry(json!({"sudo": true})),
        "www": sshd.entry(json!({"sudo": true, "sudo_user": "www"})),
    });
    let minion = fleet.prepare_minion("a", &[], settings(&fleet, &roster));
    let became = call(&minion, "???*", &["cmd.run", "echo $BECAME"]).ok().json();
    assert_eq!(became["local"], json!({"plain": "", "root": "root", "www": "www"}));
    require!(Uid::effective().is_root(), "root, for `runas`");
    let user = call(&minion, "plain", &["cmd.run", "id -un", "runas=nobody"]).ok().json();
    assert_eq!(user["local"], "nobody");
    call(&minion, "plain", &["cmd.run", "id", "runas=no'one"]).fails(1, "no'one does not exist");
}

#[test]
fn secrets_are_in_no_grain_log_file_argument_or_variable() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let roster = json!({
        "locked": sshd.entry(json!({"priv": "locked", "priv_passwd": SECRET, "passwd": SECRET})),
        "wrong": sshd.entry(json!({"priv": "locked", "priv_passwd": "hunter2", "user": "nobody"})),
    });
    let master = fleet.master("m1", json!({"log_level": "trace"}));
    let mut settings = settings(&fleet, &roster);
    settings["log_level"] = json!("trace");
    let _minion = fleet.minion("a", &[&master], settings);
    let grains = wait_for_core_grains(&master, "locked");
    let refused = master.brine(&["wrong", "test.ping"]).fails(1, "Permission denied");
    let seen = master.job(&["locked", "cmd.run", "env; cat"]);
    assert!(!format!("{grains}{refused:?}{seen}").contains("hunter2"));

    let is_ours = |pid: &u32| {
        fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(fleet.dir()))
    };
    let clients: Vec<_> = processes().filter(is_ours).collect();
    assert!(!clients.is_empty());
    for (pid, part) in clients.iter().flat_map(|pid| [(pid, "cmdline"), (pid, "environ")]) {
        let bytes = fs::read(format!("/proc/{pid}/{part}")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains("hunter2"));
    }
    let holders =
        Outcome::of(Command::new("grep").args(["-rl", "hunter2"]).current_dir(fleet.dir()));
    assert_eq!(holders.stdout, "roster\n");
}

#[test]
fn password_authentication_works() {
    let fleet = Fleet::new();
    let mut unshare = Command::new("unshare");
    let hash = Command::new("openssl").args(["passwd", "-6", SECRET]).output();
    let isolates = Command::new("unshare").args(["-m", "true"]).status().is_ok_and(|s| s.success());
    require!(hash.is_ok() && isolates, "openssl, and root with `unshare -m`");
    let hash = hash.unwrap();
    // Only this `sshd` sees the substitute password file.
    let shadow = format!("root:{}:19000:0:99999:7:::\n", Outcome::from(hash).ok().stdout.trim());
    unshare.args(["-m", "sh", "-c", r#"mount --bind "$0" /etc/shadow && exec "$@""#]);
    unshare.arg(fleet.write("shadow", shadow)).arg(SSHD);
    let Some(sshd) = Sshd::start_with(&fleet, unshare) else { return };
    let with = |password| sshd.entry(json!({"priv": "absent", "passwd": password}));
    let roster = json!({"right": with(SECRET), "wrong": with("hunter2")});
    let minion = fleet.prepare_minion("a", &[], settings(&fleet, &roster));
    call(&minion, "right", &["test.ping"]).ok();
    call(&minion, "wrong", &["test.ping"]).fails(1, "Permission denied");
}

#[test]
fn an_edited_roster_is_followed_and_a_bad_one_changes_nothing() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let (master, minion) = start(&fleet, json!({"h": sshd.entry(json!({"tty": true}))}));
    minion.wait_for_log("`tty` has no effect");
    fleet.write("roster", "h:\n  host: -oProxyCommand=id\n");
    master.run(&["resource.refresh", "minion=a"]).fails(1, "line 2: h.host: expected a name");
    assert_eq!(master.job(&["h", "test.ping"]), json!({"h": true}));

    let moved = sshd.entry(json!({"port": fleet.free_address().port()}));
    settings(&fleet, &json!({"h": moved, "$(id) -x": sshd.entry(json!({}))}));
    master.wait_for_count(json!({"ssh": 2}));
    master.brine(&["h", "test.ping"]).fails(1, "Connection refused");
    assert_eq!(master.job(&["$(id) -x", "test.ping"]), json!({"$(id) -x": true}));
}
