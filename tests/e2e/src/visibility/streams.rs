//! Resuming a stream of events.

use brine_harness::Api;

use super::*;

const PATH: &str = "/v1/events/stream?tag=app/*";

fn send(minion: &Minion, number: u64, padding: usize) {
    let data = json!({"n": number, "padding": "x".repeat(padding)}).to_string();
    minion.call(&["event.send", "app/x", &data]).ok();
}

#[test]
fn a_stream_resumes_exactly_or_says_that_it_cannot() {
    let fleet = Fleet::new();
    let users = json!({"junior": [{"web*": ["test.ping"]}]});
    let mut master = fleet.api_master("m1", users.clone(), json!({"event_log_max_bytes": 500_000}));
    let [web, db] = ["web", "zzq-db"].map(|id| fleet.minion(id, &[&master], json!({})));
    let junior = Api::of(&master).login("junior");
    let resume = |id: &str| junior.with_header("Last-Event-ID", id).stream(PATH);

    let mut streams = [(); 3].map(|()| junior.stream(PATH));
    for number in 0..3 {
        send(&db, 100, 0);
        send(&web, number, 0);
    }
    let mut ids = Vec::new();
    for stream in &mut streams {
        for number in 0..3 {
            let event = stream.next_event().unwrap();
            assert_eq!(event.data["data"]["data"]["n"], number);
            ids.push(event.id.unwrap());
        }
    }
    drop(streams);

    let backup = fleet.dir().join("backup");
    master.run(&["backup.create", backup.to_str().unwrap()]).ok();
    master.restart();
    let mut stream = resume(&ids[0]);
    send(&web, 3, 0);
    let events = [(); 3].map(|()| stream.next_event().unwrap());
    assert_eq!(
        events.each_ref().map(|it| it.data["data"]["data"]["n"].as_u64().unwrap()),
        [1, 2, 3]
    );
    let after_backup = events[2].id.clone().unwrap();
    drop(stream);

    (4..12).for_each(|number| send(&web, number, 100_000));
    wait_until("the log to be trimmed", || {
        let kept =
            Vec::from_iter(master.events("app/*").into_iter().map(|it| it.1["data"]["n"].clone()));
        kept.contains(&json!(11)) && !kept.contains(&json!(4))
    });
    assert_eq!(resume(&after_backup).next_event().unwrap().event.as_deref(), Some("gap"));

    master.kill();
    [master.pki_dir(), master.data_dir()]
        .iter()
        .for_each(|it| std::fs::remove_dir_all(it).unwrap());
    master.client("brine-master", &["--restore", backup.to_str().unwrap()]).ok();
    master.start();
    let other = fleet.api_master("m2", users, json!({}));
    let status = |master: &Master, id: &str| {
        Api::of(master).login("junior").with_header("Last-Event-ID", id).stream(PATH).status
    };
    assert_eq!([status(&master, &ids[0]), status(&master, &after_backup)], [200, 410]);
    assert_eq!([status(&other, &ids[0]), status(&master, &ids[0][..ids[0].len() - 1])], [410, 422]);
}
