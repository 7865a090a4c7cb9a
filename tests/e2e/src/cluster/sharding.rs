//! Inventories that are sharded over a ring.

use std::sync::atomic::{AtomicBool, Ordering};

use brine_harness::{
    Fleet, Master, Minion, Outcome, Relay, wait_for, wait_for_equal_digests, wait_until,
};
use serde_json::{Value, json};

use super::{joining_master, members, wait_until_formed, wipe};
use crate::inventories::{
    chunk_files, colours, corrupt_file, from_file, relayed, vms, wait_for_colours,
};

pub(crate) fn routed(route: &str) -> Value {
    json!({"cluster_cache_routing": {"resource_grains": route}})
}

/// The settings of a minion with these VMs, in chunks of about fifty.
fn source(fleet: &Fleet, name: &str, records: String) -> Value {
    let mut settings = from_file(&fleet.write(name, records));
    settings["resource_register_chunk_size"] = 200.into();
    settings
}

/// Starts a minion of the first master with 3,000 red VMs, and waits until the ring has placed
/// them.
#[track_caller]
pub(crate) fn populate(fleet: &Fleet, masters: &[Master], copies: u64) -> Minion {
    let minion = fleet.minion("edge", &[&masters[0]], source(fleet, "vms", vms(0..3000, "red")));
    settle(masters, 3000 * copies);
    minion
}

fn bank(master: &Master) -> Value {
    master.answer(&["cluster.status"])["banks"]["resource_grains"].take()
}

/// Waits until the digests are equal and the masters hold the given number of resources in total.
#[track_caller]
pub(super) fn settle<'a>(
    masters: impl IntoIterator<Item = &'a Master> + Clone,
    total: u64,
) -> Vec<u64> {
    wait_for("the ring to settle", || {
        let banks = Vec::from_iter(masters.clone().into_iter().map(bank));
        let held = Vec::from_iter(banks.iter().map(|bank| bank["rows"].as_u64().unwrap()));
        let agree =
            banks.iter().all(|it| it["digest"].is_string() && it["digest"] == banks[0]["digest"]);
        (agree && held.iter().sum::<u64>() == total).then_some(held)
    })
}

fn chunks_received(master: &Master) -> u64 {
    let members = members(master)["members"].take();
    members.as_array().unwrap().iter().map(|it| it["chunks_received"].as_u64().unwrap()).sum()
}

/// Queries the colours repeatedly while `work` runs, and returns the distinct answers.
fn answers_during(master: &Master, work: impl FnOnce()) -> Vec<Value> {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    std::thread::scope(|threads| {
        let asking = threads.spawn(|| {
            let mut answers = vec![colours(master)];
            while !stopped.load(Ordering::Relaxed) {
                answers.push(colours(master));
                answers.dedup();
            }
            answers
        });
        let stop = StopOnDrop(&stopped);
        work();
        drop(stop);
        asking.join().unwrap()
    })
}

#[test]
fn every_member_of_a_ring_answers_as_a_lone_master_does() {
    let fleet = Fleet::new();
    let mut ring = fleet.prepare_cluster::<3>(json!({
        "cluster_cache_routing": {"resource_grains": "ring", "grains": "ring"},
        "cluster_ring_replicas": 1,
    }));
    // Only the queried master knows the nodegroup.
    let groups = json!({"nodegroups": {"few": "vm-7 or G@colour:green"}});
    ring[2].configure(groups.clone());
    ring.iter_mut().for_each(|master| master.start());
    wait_until_formed(&ring.each_ref());
    let lone = fleet.master("lone", groups);

    let odd = [
        json!({"id": "core"}),
        json!({"id": "vm:vm-3"}),
        json!({"id": "a,b c", "note": "a".repeat(60)}),
    ];
    let odd = odd.map(|record| format!("{record}\n")).concat();
    let edge = source(&fleet, "edge.jsonl", vms(0..1000, "red") + &odd);
    let mut core = source(&fleet, "core.jsonl", vms(990..1500, "blue"));
    let disks = fleet.write("disks.jsonl", vms(0..300, "green") + &odd);
    core["resource_sources"]["disk"] = json!({"file": disks});
    let _edge = fleet.minion("edge", &[&ring[0], &lone], edge);
    let _core = fleet.minion("core", &[&ring[1], &lone], core);
    lone.wait_for_count(json!({"disk": 303, "vm": 1503}));
    assert!(settle(&ring, 1816).iter().all(|&held| held > 0));

    let same = |masters: &[Master], program: &str, arguments: &[&str]| {
        let ask = |master: &Master| {
            let Outcome { code, stdout, stderr } = master.client(program, arguments);
            let mut lines =
                Vec::from_iter(stdout.lines().map(|it| it.trim_end_matches(',').to_owned()));
            // These come chunk by chunk, in no particular order.
            if arguments.contains(&"resource.list_grains") || arguments.contains(&"test.ping") {
                lines.sort();
            }
            (code, lines, stderr)
        };
        let expected = ask(&lone);
        assert!(
            expected.0 != 2 && !(expected.1.is_empty() && expected.2.is_empty()),
            "{expected:?}"
        );
        masters.iter().for_each(|master| assert_eq!(ask(master), expected, "{arguments:?}"));
    };
    for target in
        ["*", "core", "not core", "vm-99*", "G@colour:blue", "M@edge and vm-995", "T@disk"]
    {
        same(&ring, "brine", &["--preview-target", "-C", target]);
    }
    same(&ring[2..], "brine", &["--preview-target", "-N", "few"]);
    same(&ring, "brine", &["--preview-target", "-C", r"not P@note:(a|aa)+\1b"]);
    for runner in [
        &["resource.count"][..],
        &["resource.count", "tgt=G@colour:red or T@minion"],
        &["resource.count", "by=colour"],
        &["resource.list", "fields=colour,serial", "format=csv"],
        &["resource.list_grains"],
        &["resource.conflicts"],
        &["resource.show_grains", "vm", "a,b c"],
        &["resource.show_grains", "vm", "vm-995"],
        &["resource.show_grains", "vm", "vm-995", "minion=core"],
        &["resource.show_grains", "vm", "absent"],
        &["manage.up", "tgt=id:core", "tgt_type=grain"],
    ] {
        same(&ring, "brine-run", runner);
    }
    for master in &ring {
        let job = ["--static", "--out=json", "-C", "vm-9?? or vm-3 or core", "test.ping"];
        assert_eq!(master.brine(&job).json(), lone.brine(&job).json());
        let counts = |master: &Master| {
            let rows =
                master.brine(&["--explain", "--out=json", "-C", "G@colour:red and not vm-1*"]);
            Vec::from_iter(
                rows.ok().json().as_array().unwrap().iter().map(|row| row["count"].clone()),
            )
        };
        assert_eq!(counts(master), counts(&lone));
        assert_eq!(master.answer(&["resource.status"])["core"]["vm"]["count"], 510);
    }
}

#[test]
fn an_answer_is_complete_with_one_owner_down_and_an_error_names_them_when_both_are() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(routed("ring"));
    let _edge = populate(&fleet, &masters, 2);
    let [m1, m2, m3] = &mut masters;
    let _web = fleet.minion("web", &[m3], json!({}));
    m1.kill();
    assert_eq!([colours(m2), colours(m3)], [json!({"red": 3000}), json!({"red": 3000})]);
    m2.kill();
    let said = "these owners are unreachable: m1, m2";
    assert_eq!(m3.run(&["resource.list"]).fails(1, said).stdout, "");
    m3.brine(&["-G", "colour:red", "test.ping"]).fails(1, said);
    assert_eq!(m3.job(&["web", "test.ping"]), json!({"web": true}));
}

#[test]
fn a_write_whose_owners_are_away_is_kept_and_handed_over() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(routed("ring"));
    let mut minion = populate(&fleet, &masters, 2);
    minion.kill();
    masters[..2].iter_mut().for_each(|master| master.kill());
    fleet.write("vms", vms(0..3000, "red") + &vms(3000..4000, "blue"));
    minion.configure(json!({"master": masters[2].address()}));
    minion.start();
    let both = json!({"red": 3000, "blue": 1000});
    masters[2].wait_for_answer(&["resource.status"], |now| now["edge"]["vm"]["count"] == 4000);
    assert_eq!(colours(&masters[2]), both);
    let waiting = bank(&masters[2]);
    assert_eq!((&waiting["rows"], &waiting["digest"]), (&json!(4000), &Value::Null));

    masters[..2].iter_mut().for_each(|master| master.start());
    assert!(settle(&masters, 8000)[2] < 4000);
    wait_for_equal_digests(&masters.each_ref());
    masters[2].kill();
    assert_eq!(colours(&masters[1]), both);
}

#[test]
fn a_query_sees_the_old_inventory_or_the_new_one_and_outlives_the_master_that_took_it() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(routed("ring"));
    let _minion = populate(&fleet, &masters, 2);
    let [taker, other, asked] = &mut masters;
    let palette = ["red", "green", "blue", "white"];
    let answers = answers_during(asked, || {
        for colour in &palette[1..] {
            fleet.write("vms", vms(0..3000, colour));
            wait_for_colours(other, json!({*colour: 3000}));
        }
        taker.kill();
        wait_for_colours(asked, json!({"white": 3000}));
    });
    let whole = palette.map(|colour| json!({colour: 3000}));
    assert!(answers.iter().all(|answer| whole.contains(answer)), "{answers:?}");
}

#[test]
fn any_member_asks_the_minion_only_for_what_has_changed() {
    let fleet = Fleet::new();
    let mut settings = routed("ring");
    settings["cluster_ring_replicas"] = 1.into();
    let masters = fleet.cluster::<3>(settings);
    let settings = from_file(&fleet.write("vms", vms(0..60_000, "red")));
    let (mut minion, first) = relayed(&fleet, "edge", &masters[0], settings);
    minion.start();
    let held = settle(&masters, 60_000);
    let files = || masters.iter().map(|master| chunk_files(master).len()).sum::<usize>();
    let chunks: u64 = masters.iter().map(|master| bank(master)["chunks"].as_u64().unwrap()).sum();
    wait_until("the first master to delete what it handed over", || files() as u64 <= chunks);

    let second = Relay::new(fleet.free_address(), masters[1].address());
    minion.configure(json!({"master": second.address()}));
    minion.restart();
    let refresh = ["resource.refresh", "minion=edge"];
    wait_until("a refresh", || masters[1].run(&refresh).code == 0);
    assert!(second.bytes_up() * 100 < first.bytes_up(), "{} bytes", second.bytes_up());
    assert_eq!(settle(&masters, 60_000), held);
    fleet.write("vms", vms(0..60_001, "red"));
    settle(&masters, 60_001);
    assert!(second.bytes_up() * 4 < first.bytes_up(), "{} bytes", second.bytes_up());
}

#[test]
fn a_change_of_members_moves_only_their_share_and_answers_stay_whole() {
    let fleet = Fleet::new();
    let masters = fleet.cluster::<3>(routed("ring"));
    let mut minion = populate(&fleet, &masters, 2);
    minion.kill();
    let mut new = joining_master(&fleet, "m4", &masters.each_ref());
    new.configure(routed("ring"));
    new.restart();
    let [m1, m2, m3] = &masters;
    let answers = answers_during(m2, || {
        let before = masters.each_ref().map(chunks_received);
        m1.answer(&["cluster.add", &new.peer_address().to_string()]);
        assert_eq!(bank(&new)["lacking"], 0);
        settle([m1, m2, m3, &new], 6000);
        assert_eq!(masters.each_ref().map(chunks_received), before);

        m2.answer(&["cluster.remove", "m1"]);
        settle([m2, m3, &new], 6000);
    });
    // Each query is a job, so the job caches agree only once the queries have stopped.
    wait_until_formed(&[m2, m3, &new]);
    assert_eq!(answers, [json!({"red": 3000})]);
    m1.run(&["resource.count"]).fails(1, "does not know the whole inventory");
}

#[test]
fn a_wiped_or_damaged_owner_repairs_itself_from_the_other_and_then_from_the_minion() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(routed("ring"));
    let mut settings = from_file(&fleet.write("vms", vms(0..12_000, "red")));
    settings["resource_register_chunk_size"] = 4000.into();
    let mut minion = fleet.minion("edge", &[&masters[0]], settings);
    let held = settle(&masters, 24_000);
    minion.kill();

    wipe(&mut masters[1]);
    masters[1].start();
    wait_until_formed(&masters.each_ref());
    assert_eq!(settle(&masters, 24_000), held);

    // The index is lost too, so the damage is detected at startup.
    masters[2].kill();
    chunk_files(&masters[2]).iter().step_by(2).for_each(|file| corrupt_file(file));
    std::fs::remove_dir_all(masters[2].data_dir().join("registry/index")).unwrap();
    masters[2].start();
    assert_eq!(settle(&masters, 24_000), held);

    chunk_files(&masters[1]).iter().for_each(|file| corrupt_file(file));
    assert_eq!(colours(&masters[1]), json!({"red": 12_000}));
    assert_eq!(settle(&masters, 24_000), held);

    masters.iter().flat_map(chunk_files).for_each(|file| corrupt_file(&file));
    masters[0].run(&["resource.count", "by=colour"]).fails(1, "would be incomplete");
    wait_until("the loss to show", || bank(&masters[0])["digest"].is_null());
    minion.start();
    wait_until("the minion to send it again", || {
        masters[2].run(&["resource.count", "by=colour"]).code == 0
    });
    assert_eq!(colours(&masters[2]), json!({"red": 12_000}));
}

#[test]
fn the_route_changes_both_ways_as_the_masters_restart_in_turn() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    populate(&fleet, &masters, 3).kill();
    for (route, copies) in [("ring", 2), ("replicate", 3)] {
        for turn in 0..3 {
            masters[turn].configure(routed(route));
            masters[turn].restart();
            wait_until_formed(&masters.each_ref());
            masters.iter().for_each(|master| assert_eq!(colours(master), json!({"red": 3000})));
        }
        settle(&masters, 3000 * copies);
    }
    masters[1..].iter_mut().for_each(|master| master.kill());
    assert_eq!(colours(&masters[0]), json!({"red": 3000}));
}

#[test]
fn plans_and_the_mine_find_minions_whose_grains_are_sharded() {
    let fleet = Fleet::new();
    let ring = json!({"cluster_cache_routing": {"grains": "ring"}, "cluster_ring_replicas": 1});
    let masters = fleet.cluster::<3>(ring);
    let units = [0, 1, 2].map(|n| {
        let role = if n == 0 { "web" } else { "db" };
        let unit =
            fleet.minion(&format!("u{n}"), &[&masters[n]], json!({"grains": {"role": role}}));
        let readers = ["allow_tgt=role:web", "allow_tgt_type=grain"];
        unit.answer(
            &[&["mine.send", "word", "mine_function=test.echo", role][..], &readers].concat(),
        );
        unit
    });
    let get = |unit: &Minion| unit.answer(&["mine.get", "role:db", "word", "grain"]);
    wait_until("the mine", || get(&units[0]) == json!({"u1": "db", "u2": "db"}));
    assert_eq!(get(&units[1]), json!({}));
    masters[0].answer(&["plan.set", "db", "units=3", "tgt=G@role:db"]);
    masters[1].wait_for_answer(&["plan.show", "db"], |plan| plan["joined"] == 2);
    wait_until("each minion's grains to be on one master", || {
        let held = |master: &Master| {
            master.answer(&["cluster.status"])["banks"]["grains"]["rows"].as_u64()
        };
        masters.iter().map(held).sum::<Option<u64>>() == Some(3)
    });
}

#[test]
fn an_answer_of_many_pages_is_whole_and_has_its_conflicts_though_an_owner_hangs() {
    let fleet = Fleet::new();
    let masters = fleet.cluster::<3>(routed("ring"));
    // Long ids that do not compress, so that each owner has several pages of them.
    let id = |n: u32| {
        let mut bytes = [0; 120];
        blake3::Hasher::new().update(&n.to_le_bytes()).finalize_xof().fill(&mut bytes);
        bytes.map(|byte| format!("{byte:02x}")).concat()
    };
    let _minions = [("a", 0..20_000), ("b", 19_990..24_000)].map(|(name, numbers)| {
        let lines = numbers.map(|n| format!("{}\n", json!({"id": id(n), "colour": name})));
        let file = fleet.write(name, String::from_iter(lines));
        fleet.minion(name, &[&masters[0]], from_file(&file))
    });
    settle(&masters, 2 * 24_010);
    masters[0].pause();
    let mut expected = Vec::from_iter((0..20_000).map(id));
    expected.sort();
    assert!(masters[2].preview(&["-G", "colour:a"]) == expected);
    let warned = masters[2].brine(&["--preview-target", "-G", "colour:a"]).ok().stderr;
    assert!(warned.contains("claimed by several") && warned.contains("and 5 more"), "{warned}");
    assert_eq!(colours(&masters[2]), json!({"a": 20_000, "b": 4000}));
}
