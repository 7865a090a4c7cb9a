//! A daemon with a full disk refuses writes, loses nothing that it acknowledged, and recovers by
//! itself.

use super::*;

/// An argument too large for any free page of a database.
fn bulk() -> String {
    format!("bulk={}", String::from_iter((0..100_000).map(|_| fastrand::alphabetic())))
}

#[test]
fn a_master_with_a_full_disk_acknowledges_only_stored_data_and_recovers() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({"http_listen": fleet.free_address()}));
    let Some(disk) = SmallDisk::under(&master) else { return };
    master.start();
    let minion = fleet.minion("web", &[&master], vms(&fleet, 10));
    master.wait_for_count(json!({"vm": 10}));
    disk.fill();

    let send = |n: u64| minion.call(&["event.send", "app/x", &format!("n={n}"), &bulk()]);
    let refused = (0..50).find(|&n| send(n).code != 0).expect("the disk is full");
    send(refused + 1).fails(1, "No space left").fails(1, "it is queued");
    assert_eq!(numbers(&master, "app/x"), Vec::from_iter(0..refused));
    wait_until("it to be unready", || http(&master, "GET /readyz").1.contains("No space left"));
    assert_eq!(http(&master, "GET /healthz").0, 200);
    master.brine(&["web", "test.arg", &bulk()]).fails(1, "No space left");
    vms(&fleet, 20_000);
    master.run(&["resource.refresh", "minion=web"]).fails(1, "No space left");
    assert_eq!(master.answer(&["resource.count"]), json!({"vm": 10}));

    disk.free_space();
    master.wait_for_count(json!({"vm": 20_000}));
    let all = Vec::from_iter(0..=refused + 1);
    wait_until("the queued events", || numbers(&master, "app/x") == all);
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));
    assert_eq!(http(&master, "GET /readyz").0, 200);
    master.restart();
    assert_eq!(numbers(&master, "app/x"), all);
    assert_eq!(master.answer(&["resource.count"]), json!({"vm": 20_000}));
}

#[test]
fn a_minion_with_a_full_disk_refuses_events_takes_jobs_and_recovers() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut minion = fleet.prepare_minion("web", &[&master], vms(&fleet, 10));
    let Some(disk) = SmallDisk::under(&minion) else { return };
    minion.start();
    master.wait_for_count(json!({"vm": 10}));
    disk.fill();
    minion.call(&["event.send", "app/x", "n=1", &bulk()]).fails(1, "No space left");
    vms(&fleet, 20);
    master.run(&["resource.refresh", "minion=web"]).fails(1, "No space left");
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));

    disk.free_space();
    minion.answer(&["event.send", "app/x", "n=2"]);
    assert_eq!(numbers(&master, "app/x"), [2]);
    master.wait_for_count(json!({"vm": 20}));
}

#[test]
fn a_member_with_a_full_disk_keeps_its_links_and_catches_up() {
    let fleet = Fleet::new();
    let mut masters = fleet.prepare_cluster::<3>(json!({}));
    let Some(disk) = SmallDisk::under(&masters[2]) else { return };
    masters.iter_mut().for_each(|master| master.start());
    let [first, _, full] = &masters;
    let minion = fleet.minion("web", &[first], vms(&fleet, 10));
    let _far = fleet.minion("far", &[full], json!({}));
    full.wait_for_count(json!({"vm": 10}));
    let links = || full.log().matches("linked to peer").count();
    let before = links();

    disk.fill();
    vms(&fleet, 20_000);
    first.run(&["resource.refresh", "minion=web"]);
    (0..20).for_each(|n| drop(minion.answer(&["event.send", "app/x", &format!("n={n}"), &bulk()])));
    for what in ["inventories", "events"] {
        wait_until(what, || full.log().contains(&format!("cannot copy {what} from m")));
    }
    let status = || full.run(&["--out=json", "status"]).json();
    let told = status();
    assert_eq!(told["ready"], false, "{told}");
    assert!(told["problems"].to_string().contains("cannot copy events from m"), "{told}");
    assert_eq!(full.answer(&["resource.count"]), json!({"vm": 10}));
    assert_eq!(first.job(&["far", "test.ping"]), json!({"far": true}));
    assert_eq!(links(), before, "{}", full.log());

    disk.free_space();
    full.wait_for_count(json!({"vm": 20_000}));
    wait_until("the events", || numbers(full, "app/x") == Vec::from_iter(0..20));
    wait_until("the trouble to end", || !status()["problems"].to_string().contains("cannot copy"));
}
