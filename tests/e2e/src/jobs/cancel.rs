//! Ctrl-C, `saltutil.kill_job` and `jobs.cancel` keep a job from starting on further targets.

use super::*;

/// Waits for the first line of `--show-jid`.
fn jid_of(client: &mut Child) -> String {
    let mut line = [0; "jid: \n".len() + 20];
    client.stdout.as_mut().unwrap().read_exact(&mut line).unwrap();
    str::from_utf8(&line[5..25]).unwrap().to_owned()
}

fn signal(client: &Child, signal: Signal) {
    kill(Pid::from_raw(client.id() as i32), signal).unwrap();
}

fn wait_for_counts(master: &Master, jid: &str, counts: Value) {
    master.wait_for_answer(&["jobs.list_job", jid], |job| job["Counts"] == counts);
}

#[test]
fn ctrl_c_cancels_a_batch_and_a_lost_terminal_does_not() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _minions = ["a", "b", "c"].map(|id| fleet.minion(id, &[&master], json!({})));
    let [cancelled, kept] = ["cancelled", "kept"].map(|name| Gate::new(&fleet, name));

    let mut client = spawn(&master, &["-b1", "--show-jid", "*", "cmd.run", &cancelled.command()]);
    let jid = jid_of(&mut client);
    cancelled.wait_for("+");
    signal(&client, Signal::SIGINT);
    finish(client).fails(130, "cancelled on the 2 targets").fails(130, &jid);
    master.restart();
    cancelled.open();
    wait_for_counts(&master, &jid, json!({"returned": 1, "expired": 2}));
    master.wait_for_answer(&["manage.down"], |down| *down == json!([]));

    let mut client = spawn(&master, &["-b1", "--show-jid", "*", "cmd.run", &kept.command()]);
    let jid = jid_of(&mut client);
    kept.wait_for("+");
    signal(&client, Signal::SIGHUP);
    finish(client);
    kept.open();
    wait_for_counts(&master, &jid, json!({"returned": 3}));
    assert_eq!(cancelled.notes(), "+-");
}

#[test]
fn ctrl_c_cancels_a_job_queued_for_a_disconnected_minion() {
    let fleet = Fleet::new();
    let (master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let [_a, mut away] = ["a", "b"].map(|id| fleet.minion(id, &[&master], json!({})));
    stop(&mut away, &master);
    let mut client =
        spawn(&master, &["--queue=600", "--show-jid", "*", "cmd.run", &gate.command()]);
    let jid = jid_of(&mut client);
    gate.wait_for("+");
    signal(&client, Signal::SIGINT);
    finish(client).fails(130, "cancelled on the 1 target");
    gate.open();
    away.start();
    wait_until("the minion", || master.brine(&["b", "test.ping"]).code == 0);
    wait_for_states(&master, &jid, json!({"a": "returned", "b": "expired"}));
    assert_eq!(gate.notes(), "+-");
}

#[test]
fn kill_job_cancels_the_rest_from_the_master_and_from_the_minion() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let [a, _b, mut away] = ["a", "b", "c"].map(|id| fleet.minion(id, &[&master], json!({})));
    stop(&mut away, &master);
    let [first, second, queued] = ["first", "second", "queued"].map(|name| Gate::new(&fleet, name));

    let jid = start(&master, &["-b1", "--queue=600", "*", "cmd.run", &first.command()]);
    first.wait_for("+");
    master.job(&["-L", "a,b", "saltutil.kill_job", &jid]);
    wait_for_states(&master, &jid, json!({"a": "returned", "b": "expired", "c": "expired"}));

    let jid = start(&master, &["-b1", "--queue=600", "*", "cmd.run", &second.command()]);
    second.wait_for("+");
    a.answer(&["saltutil.kill_job", &jid]);
    wait_for_states(&master, &jid, json!({"a": "returned", "b": "expired", "c": "expired"}));

    let jid = start(&master, &["--queue=600", "c", "cmd.run", &queued.command()]);
    master.job(&["a", "saltutil.kill_job", &format!("jid={jid}")]);
    away.start();
    master.wait_for_answer(&["manage.down"], |down| *down == json!([]));
    master.job(&["*", "test.ping"]);
    assert_eq!([&first, &second, &queued].map(Gate::notes), ["+", "+", ""]);
}

#[test]
fn any_member_cancels_a_job_also_while_its_master_is_down() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster::<3>(json!({}));
    let [_a, _b] = ["a", "b"].map(|id| fleet.minion(id, &[&m3], json!({})));
    let mut away = fleet.minion("c", &[&m1], json!({}));
    stop(&mut away, &m1);
    let [batch, queued] = ["batch", "queued"].map(|name| Gate::new(&fleet, name));

    let jid = start(&m1, &["-b1", "-L", "a,b", "cmd.run", &batch.command()]);
    batch.wait_for("+");
    assert_eq!(m2.answer(&["jobs.cancel", &jid]), json!({"jid": jid, "cancelled": 1}));
    batch.open();
    wait_for_states(&m3, &jid, json!({"a": "returned", "b": "expired"}));
    assert_eq!(m3.answer(&["jobs.cancel", &jid])["cancelled"], 0);
    m2.run(&["jobs.cancel", "20200101000000000000"]).fails(1, "there is no job");
    m2.run(&["jobs.cancel", "7"]).fails(2, "twenty digits");

    let jid = start(&m1, &["--queue=600", "c", "cmd.run", &queued.command()]);
    wait_for_states(&m2, &jid, json!({"c": "not connected"}));
    m1.kill();
    m2.run(&["jobs.cancel", &jid]).fails(1, "takes effect when that master is back");
    away.start();
    m1.start();
    wait_for_states(&m1, &jid, json!({"c": "expired"}));
    wait_until("the minion", || m1.brine(&["c", "test.ping"]).code == 0);
    assert_eq!([&batch, &queued].map(Gate::notes), ["+-", ""]);
}
