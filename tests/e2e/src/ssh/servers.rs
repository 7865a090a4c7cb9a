//! SSH servers with noisy logins, or with low session or connection limits.

use super::*;

fn wait_for_log(fleet: &Fleet, text: &str) {
    wait_until(&format!("sshd to log {text:?}"), || {
        fs::read_to_string(fleet.dir().join("sshd.log")).unwrap().contains(text)
    });
}

#[test]
fn login_and_logout_output_never_appears_in_a_result() {
    let fleet = Fleet::new();
    let noise = "echo hello; printf careful >&2; trap 'echo bye; echo gone >&2' EXIT\n\
                 export FROM_LOGIN=yes SHELL=/bin/bash BASH_ENV=~/.bashrc; cd /\n";
    fleet.write(".bashrc", noise);
    let login = "ForceCommand=. $HOME/.bashrc; $SSH_ORIGINAL_COMMAND; yes after | head -9999";
    let Some(sshd) = Sshd::with_option(&fleet, login) else { return };
    let roster = json!({"h": sshd.entry(json!({})), "sudo": sshd.entry(json!({"sudo": true}))});
    let minion = fleet.prepare_minion("a", &[], settings(&fleet, &roster));
    let cases: &[(&[&str], Value)] = &[
        (&["cmd.run", "echo $FROM_LOGIN; pwd", "cwd=/usr"], json!("yes\n/usr")),
        (&["cmd.run", "printf x", "shell=/bin/bash", "rstrip=False"], json!("x")),
        (&["cmd.run", "bash -c 'echo inner'"], json!("inner")),
        (&["cmd.run", "bash -c 'echo inner'", "python_shell=False"], json!("inner")),
        (
            &["cmd.run_all", "echo 1; echo 2 >&2"],
            json!({"retcode": 0, "stdout": "1", "stderr": "2"}),
        ),
        (&["cmd.which", "absent"], json!(null)),
        (&["grains.get", "kernel"], json!("Linux")),
    ];
    for (id, (words, expected)) in
        ["h", "sudo"].iter().flat_map(|id| cases.iter().map(move |it| (id, it)))
    {
        let mut answer = call(&minion, id, words).ok().json()["local"].take();
        answer.as_object_mut().map(|all| all.shift_remove("pid"));
        assert_eq!(&answer, expected, "{id}: {words:?}");
    }
}

#[test]
fn calls_of_several_processes_wait_for_a_free_session_and_each_runs_once() {
    for sessions in [1, 2] {
        let fleet = Fleet::new();
        let Some(sshd) = Sshd::with_option(&fleet, &format!("MaxSessions={sessions}")) else {
            return;
        };
        let (master, minion) = start(&fleet, json!({"h": sshd.entry(json!({}))}));
        wait_for_core_grains(&master, "h");
        let hold = ["cmd.run", "echo >>runs; until [ -e go ]; do sleep 0.05; done; echo done"];
        let runs = || fs::read(fleet.dir().join("runs")).map_or(0, |lines| lines.len());
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert_eq!(master.job(&["h", hold[0], hold[1]])["h"], "done"));
                scope.spawn(|| assert_eq!(call(&minion, "h", &hold).ok().json()["local"], "done"));
            }
            wait_until("every session to be taken", || runs() == sessions);
            wait_for_log(&fleet, "no more sessions");
            fleet.write("go", "");
        });
        assert_eq!((runs(), sshd.logins()), (6, 1));
    }
}

#[test]
fn the_commands_of_killed_calls_continue_and_block_no_other() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::with_option(&fleet, "MaxSessions=2") else { return };
    let roster = json!({"h": sshd.entry(json!({"timeout": 10}))});
    let minion = fleet.prepare_minion("a", &[], settings(&fleet, &roster));
    let hold = "echo >>runs; while [ -e runs -a ! -e go ]; do sleep 0.05; done; echo >>ends";
    let count = |name| fs::read(fleet.dir().join(name)).map_or(0, |lines| lines.len());
    for number in 1..=2 {
        let mut command = minion.command("brine-call");
        command.args(["-r", "--tgt", "h", "cmd.run", hold]);
        let mut killed = spawn_tied(command);
        wait_until("the command to start", || count("runs") == number);
        killed.kill().unwrap();
        killed.wait().unwrap();
    }
    assert_eq!(call(&minion, "h", &["cmd.run", "echo next"]).ok().json()["local"], "next");
    fleet.write("go", "");
    wait_until("both commands to finish", || count("ends") == 2);
}

#[test]
fn a_server_that_allows_no_session_is_an_error() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::with_option(&fleet, "MaxSessions=0") else { return };
    let roster = json!({"h": sshd.entry(json!({"timeout": 5}))});
    let minion = fleet.prepare_minion("a", &[], settings(&fleet, &roster));
    call(&minion, "h", &["test.ping"]).fails(1, "see its MaxSessions");
}

#[test]
fn a_connection_dropped_by_max_startups_is_retried_until_the_timeout() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::with_option(&fleet, "MaxStartups=1") else { return };
    let mut roster: Value = (0..6).map(|n| (format!("h{n}"), sshd.entry(json!({})))).collect();
    roster["brief"] = sshd.entry(json!({"timeout": 3}));
    let minion = fleet.prepare_minion("a", &[], settings(&fleet, &roster));
    let only_place = wait_for("the only place", || {
        let (mut stream, mut start) = (TcpStream::connect(sshd.address).ok()?, [0; 4]);
        std::io::Read::read_exact(&mut stream, &mut start).ok()?;
        (&start == b"SSH-").then_some(stream)
    });
    std::thread::scope(|scope| {
        let pinged = scope.spawn(|| call(&minion, "h*", &["test.ping"]).ok().json());
        call(&minion, "brief", &["test.ping"]).fails(1, "MaxStartups");
        drop(only_place);
        let all: Value = (0..6).map(|n| (format!("h{n}"), true)).collect();
        assert_eq!(pinged.join().unwrap()["local"], all);
    });
}
