//! Beacons: the events that they send and suppress, and their configuration from pillar.

use std::fs;
use std::path::{Path, PathBuf};

use brine_harness::{Fleet, Master, Minion, wait_for, wait_until};
use serde_json::{Value, json};

/// A minion whose `inotify` beacon watches paths in one directory, including a file `sentinel`.
struct Watched {
    master: Master,
    minion: Minion,
    dir: PathBuf,
    /// How many events have been consumed.
    seen: usize,
    _fleet: Fleet,
}

impl Watched {
    fn new(files: Value, mut arguments: Value, prepare: impl FnOnce(&Path)) -> Self {
        let fleet = Fleet::new();
        let dir = fleet.dir().join("watched");
        fs::create_dir(&dir).unwrap();
        prepare(&dir);
        let files = files.as_object().unwrap().iter();
        arguments["files"] = files
            .map(|(name, it)| (dir.join(name).to_str().unwrap().to_owned(), it.clone()))
            .collect();
        arguments["files"][dir.join("sentinel").to_str().unwrap()] =
            json!({"mask": ["close_write"]});
        let master = fleet.master("m1", json!({}));
        let settings =
            json!({"beacons": {"inotify": [arguments]}, "file_roots": {"base": [fleet.dir()]}});
        let minion = fleet.minion("web", &[&master], settings);
        fs::write(dir.join("sentinel.new"), "").unwrap();
        Self { master, minion, dir, seen: 0, _fleet: fleet }
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.dir.join(name), text).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.dir.join(from), self.dir.join(to)).unwrap();
    }

    /// The change and name of each event since the last call. Events are ordered, so the sentinel's
    /// event shows that no earlier one is still in flight.
    fn changes(&mut self) -> Vec<String> {
        self.write("sentinel.new", "");
        self.rename("sentinel.new", "sentinel");
        let mut changes = wait_for("the sentinel's event", || {
            let events = self.master.events("salt/beacon/*").into_iter().skip(self.seen);
            let changes = Vec::from_iter(events.map(|(_, body)| {
                let path = Path::new(body["path"].as_str().unwrap()).strip_prefix(&self.dir);
                format!("{} {}", body["change"].as_str().unwrap(), path.unwrap().display())
            }));
            changes.last()?.ends_with(" sentinel").then_some(changes)
        });
        self.seen += changes.len();
        changes.pop();
        changes
    }

    /// Makes several changes, which the minion reads only after all are done.
    fn change_while_paused(&mut self, change: impl FnOnce(&Self)) -> Vec<String> {
        self.minion.pause();
        change(self);
        self.minion.resume();
        self.changes()
    }
}

fn beacons(minion: &Minion) -> Value {
    minion.answer(&["beacons.list", "return_yaml=False"])
}

fn first_event(master: &Master, tag: &str) -> Value {
    wait_for(tag, || master.events(tag).into_iter().next()).1
}

fn fields(body: &Value) -> Vec<&str> {
    body.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn metric_beacons_send_salts_tags_and_flat_bodies() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let configured = json!({
        "load": [{"averages": {"1m": [-2, -1]}}, {"onchangeonly": true}],
        "memusage": [{"percent": "0%"}, {"interval": 0.05}],
        "diskusage": [{"/": "0%"}, {"/no/such/mount": 1}, {"interval": 3600}],
        "off": [{"beacon_module": "memusage"}, {"percent": 0}, {"enabled": false}],
        "quiet": [{"beacon_module": "memusage"}, {"percent": 100}],
    });
    let minion = fleet.minion("web", &[&master], json!({"beacons": configured}));
    wait_until("a beacon to repeat", || master.events("salt/beacon/web/memusage/").len() > 3);
    for (name, own) in [
        ("load", &["1m", "5m", "15m"][..]),
        ("memusage", &["memusage"]),
        ("diskusage", &["diskusage", "mount"]),
    ] {
        let body = first_event(&master, &format!("salt/beacon/web/{name}/"));
        assert_eq!(fields(&body), [own, &["id", "_stamp", "event_id", "seq"]].concat());
        assert!(body["id"] == "web" && body[own[0]].is_f64(), "{body}");
    }
    let counts = ["load", "diskusage", "off", "quiet"]
        .map(|name| master.events(&format!("salt/beacon/web/{name}/")).len());
    assert_eq!(counts, [1, 1, 0, 0]);
    assert_eq!(beacons(&minion)["diskusage"][3]["_error"], "nothing is mounted at /no/such/mount");
    assert!(
        minion.answer(&["beacons.list"]).as_str().unwrap().starts_with("beacons:\n  diskusage:\n")
    );
}

#[test]
fn a_file_stays_watched_however_it_is_saved_and_each_save_is_one_event() {
    let mut watched = Watched::new(json!({"etc/app.conf": null}), json!({}), |_| {});
    let made = watched.change_while_paused(|it| {
        fs::create_dir(it.dir.join("etc")).unwrap();
        it.write("etc/app.conf", "absent at the start, with its folder");
    });
    assert_eq!(made, ["IN_CREATE etc/app.conf"]);
    let saves: [fn(&Watched); 4] = [
        |it| it.write("etc/app.conf", "in place"),
        |it| {
            it.write("etc/draft", "by a rename");
            it.rename("etc/draft", "etc/app.conf");
        },
        |it| {
            it.rename("etc/app.conf", "etc/app.conf~");
            it.write("etc/app.conf", "after moving the old one away");
        },
        |it| {
            it.rename("etc", "etc.old");
            fs::create_dir(it.dir.join("etc")).unwrap();
            it.write("etc/app.conf", "in a new folder");
        },
    ];
    for save in saves.into_iter().chain([saves[0]]) {
        assert_eq!(watched.change_while_paused(save), ["IN_MODIFY etc/app.conf"]);
    }
    fs::remove_file(watched.dir.join("etc/app.conf")).unwrap();
    assert_eq!(watched.changes(), ["IN_DELETE etc/app.conf"]);
    assert_eq!(watched.change_while_paused(saves[0]), ["IN_CREATE etc/app.conf"]);

    let (tag, body) = watched.master.events("salt/beacon/*").remove(0);
    assert_eq!(tag, format!("salt/beacon/web/inotify/{}/etc/app.conf", watched.dir.display()));
    assert_eq!(fields(&body), ["path", "change", "id", "_stamp", "event_id", "seq"]);
}

#[test]
fn a_link_is_followed_to_wherever_it_points() {
    let link = |dir: &Path, target: &str| {
        fs::write(dir.join(target), "").unwrap();
        std::os::unix::fs::symlink(target, dir.join("draft")).unwrap();
        fs::rename(dir.join("draft"), dir.join("link")).unwrap();
    };
    let mut watched =
        Watched::new(json!({"link": {"mask": "modify"}}), json!({}), |dir| link(dir, "a"));
    assert_eq!(watched.change_while_paused(|it| it.write("a", "1")), ["IN_MODIFY link"]);
    assert_eq!(watched.change_while_paused(|it| link(&it.dir, "b")), ["IN_MODIFY link"]);
    assert_eq!(watched.change_while_paused(|it| it.write("a", "2")), [""; 0]);
    assert_eq!(watched.change_while_paused(|it| it.write("b", "3")), ["IN_MODIFY link"]);
}

#[test]
fn directories_are_watched_recursively_except_for_exclusions() {
    let exclude = json!(["*.tmp", {r"\d{3}$": {"regex": true}}]);
    let files = json!({
        "deep": {"mask": ["create"], "recurse": true, "auto_add": true, "exclude": exclude},
        "flat": {"mask": ["modify"]},
    });
    let mut watched = Watched::new(files, json!({"coalesce": true}), |dir| {
        fs::create_dir_all(dir.join("deep/old")).unwrap();
        fs::create_dir_all(dir.join("flat/below")).unwrap();
    });
    let changes = watched.change_while_paused(|it| {
        fs::create_dir(it.dir.join("deep/new")).unwrap();
        let names = "deep/new/a deep/old/b deep/c.tmp deep/d123 flat/below/e flat/f flat/g flat/f";
        names.split(' ').for_each(|name| it.write(name, "text"));
    });
    let expected = [
        "IN_CREATE|IN_ISDIR deep/new",
        "IN_CREATE deep/new/a",
        "IN_CREATE deep/old/b",
        "IN_MODIFY flat/f",
        "IN_MODIFY flat/g",
    ];
    assert_eq!(changes, expected);
    assert_eq!(
        watched.change_while_paused(|it| it.write("deep/new/line\nbreak", "")),
        ["IN_CREATE deep/new/line\nbreak"]
    );
}

#[test]
fn an_overflow_is_reported_and_the_watch_goes_on() {
    let files = json!({"busy": {"mask": ["modify"], "exclude": ["*/noise*"]}});
    let mut watched =
        Watched::new(files, json!({}), |dir| fs::create_dir(dir.join("busy")).unwrap());
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    watched.minion.pause();
    for number in 0..limit.trim().parse().unwrap() {
        watched.write(&format!("busy/noise{}", number % 2u32), "x");
    }
    watched.minion.resume();
    watched.minion.wait_for_log("its queue overflowed");
    wait_until("an event for each path", || watched.master.events("salt/beacon/*").len() == 2);
    assert_eq!(first_event(&watched.master, "*/busy")["change"], "IN_Q_OVERFLOW");
    watched.seen = 2;
    assert_eq!(
        watched.change_while_paused(|it| it.write("busy/file", "x")),
        ["IN_MODIFY busy/file"]
    );
}

#[test]
fn only_the_changes_of_a_state_run_are_dropped_however_late_they_are_read() {
    for interval in [Value::Null, json!(0.3)] {
        let arguments = json!({"disable_during_state_run": true, "interval": interval});
        let files = json!({"before": {}, "during": {}, "after": {}});
        let mut watched = Watched::new(files, arguments, |dir| {
            let state = json!({"edit": {"cmd.run": [{"name": "echo x >> during"}, {"cwd": dir}]}});
            fs::write(dir.with_file_name("edit.sls"), state.to_string()).unwrap();
        });
        let changes = watched.change_while_paused(|it| {
            it.write("before", "x");
            it.minion.call(&["--local", "state.apply", "edit"]).ok();
            it.write("after", "x");
        });
        assert_eq!(changes, ["IN_CREATE before", "IN_CREATE after"]);
        watched.minion.call(&["--local", "state.apply", "edit"]).ok();
        assert_eq!(watched.changes(), [""; 0]);
        assert_eq!(fs::read_to_string(watched.dir.join("during")).unwrap(), "x\nx\n");
    }
}

#[test]
fn a_state_run_that_is_killed_mutes_nothing_after_it() {
    let arguments = json!({"disable_during_state_run": true});
    let mut watched = Watched::new(json!({"file": {}}), arguments, |dir| {
        let command = "echo x > file; while test -e file; do sleep 0.05; done";
        let state = json!({"edit": {"cmd.run": [{"name": command}, {"cwd": dir}]}});
        fs::write(dir.with_file_name("edit.sls"), state.to_string()).unwrap();
    });
    let mut call = watched.minion.command("brine-call");
    let mut run = call.args(["--local", "state.apply", "edit"]).spawn().unwrap();
    wait_until("the run's edit", || {
        fs::read(watched.dir.join("file")).is_ok_and(|it| !it.is_empty())
    });
    run.kill().and_then(|()| run.wait()).unwrap();
    fs::remove_file(watched.dir.join("file")).unwrap();
    assert_eq!(watched.changes(), ["IN_DELETE file"]);
}

#[test]
fn beacons_follow_the_pillar_and_a_wrong_one_stops_no_other() {
    let fleet = Fleet::new();
    let once =
        |percent| json!([{"beacon_module": "memusage"}, {"percent": percent}, {"interval": 3600}]);
    let publish = |beacons: Value| fleet.write("app.sls", json!({"beacons": beacons}).to_string());
    let often = json!({"beacon_module": "memusage", "percent": 0, "interval": 0.02});
    let wrong = json!([{"files": {"/x": {"mask": ["s3cret"]}}}]);
    fleet.write("top.sls", "base: {'*': [app]}");
    publish(json!({"kept": once(0.0), "changed": once(0.0), "removed": often, "inotify": wrong}));
    let master = fleet.master("m1", json!({"pillar_roots": {"base": [fleet.dir()]}}));
    let minion = fleet.minion("web", &[&master], json!({}));
    let count = |name: &str| master.events(&format!("salt/beacon/web/{name}/")).len();
    wait_until("the pillar's beacons", || count("kept") == 1 && count("changed") == 1);
    minion.wait_for_log("`beacons.inotify.files./x.mask[0]` in pillar is invalid");
    assert!(!minion.log().contains("s3cret"));
    assert!(beacons(&minion)["inotify"][1]["_error"].as_str().unwrap().contains("`s3cret` is not"));

    fleet.write("app.sls", "{{ broken");
    minion.call(&["saltutil.refresh_pillar"]).fails(1, "there is no pillar");
    let before = count("removed");
    wait_until("a beacon to outlast a broken pillar", || count("removed") > before + 3);

    publish(json!({"kept": once(0.0), "changed": once(0.001), "added": often}));
    minion.call(&["saltutil.refresh_pillar"]).ok();
    assert_eq!(fields(&beacons(&minion)), ["added", "changed", "kept"]);
    wait_until("the new beacons", || count("changed") == 2 && count("added") > 1);
    let (removed, added) = (count("removed"), count("added"));
    wait_until("more of the new beacon", || count("added") > added + 3);
    assert_eq!((count("kept"), count("removed")), (1, removed));
}

#[test]
fn an_invalid_beacon_in_the_settings_fails_startup() {
    let fleet = Fleet::new();
    let minion = fleet.prepare_minion("web", &[], json!({}));
    fs::create_dir(minion.dir().join("minion.d")).unwrap();
    for (lines, message) in [
        ("lod:\n  - averages: {}", "line 2: beacons.lod: Brine has no beacon `lod`"),
        (
            "memusage:\n  - percent: 5\n  - run_once: true",
            "line 4: beacons.memusage.run_once: unknown key",
        ),
        ("memusage:\n  - percent: lots", "line 3: beacons.memusage.percent: expected a percentage"),
        ("diskusage:\n  - intervall: 5", "line 3: beacons.diskusage.intervall: unknown key"),
        ("load:\n  - interval: 0", "line 3: beacons.load.interval: expected a number of seconds"),
        (
            "inotify:\n  - files:\n      etc: {}",
            "line 4: beacons.inotify.files.etc: expected an absolute",
        ),
        (
            "inotify:\n  - files:\n      /a.b:\n        mask: [oneshot]",
            "line 5: beacons.inotify.files./a.b.mask[0]: `oneshot` is not supported",
        ),
    ] {
        fs::write(minion.dir().join("minion.d/b.conf"), format!("beacons:\n  {lines}\n")).unwrap();
        minion.client("brine-minion", &[]).fails(1, &format!("b.conf, {message}"));
    }
}
