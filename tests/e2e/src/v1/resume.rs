//! Reading events from one member after another.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

const EVENTS: &str = "tag=salt/netapi/hook/*";

/// Each member gets hooks of its own at once, so their logs have different orders.
fn send_hooks(apis: &[Api], goes_on: impl Fn(usize) -> bool + Sync) -> BTreeSet<String> {
    let send = &|api: &Api| {
        let names =
            (0..).take_while(|&count| goes_on(count)).map(|_| fastrand::u64(..).to_string());
        Vec::from_iter(
            names.inspect(|name| drop(api.post(&format!("/hook/{name}"), &json!({})).ok())),
        )
    };
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter(apis.iter().chain(apis).map(|api| scope.spawn(move || send(api))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn name(event: &Value) -> String {
    event["tag"].as_str().unwrap().rsplit('/').next().unwrap().into()
}

#[test]
fn events_continue_on_any_member_with_none_lost_or_doubled() {
    let fleet = Fleet::new();
    let mut masters = fleet.api_cluster::<3>(users(), json!({}));
    let token = Api::of(&masters[0]).login("admin").token().to_owned();
    let apis = masters.each_ref().map(|master| Api::of(master).with_token(&token));

    // Each page comes from another member, as behind a load balancer.
    let mut sent = send_hooks(&apis, |count| count < 40);
    let order = |api: &Api| {
        Vec::from_iter(items(api, &format!("/v1/events?{EVENTS}&limit=999")).iter().map(name))
    };
    wait_until("the copies", || apis.iter().all(|api| order(api).len() == sent.len()));
    assert!(apis.iter().any(|api| order(api) != order(&apis[0])), "the orders do not differ");
    masters[1].restart();
    wait_until("it to serve", || apis[1].get("/v1/whoami").status == 200);
    let (mut seen, mut id) = (Vec::new(), String::new());
    for api in apis.iter().cycle() {
        let cursor = if id.is_empty() { "" } else { "&cursor=" };
        let page = api.get(&format!("/v1/events?{EVENTS}&limit=7{cursor}{id}")).ok().json();
        assert_eq!(
            (&page["has_gap"], page["warnings"] == json!([])),
            (&json!(false), id.is_empty())
        );
        seen.extend(page["items"].as_array().unwrap().iter().map(name));
        id = page["next"].as_str().unwrap().into();
        if page["has_more"] == false {
            break;
        }
    }

    // A stream's member dies while events arrive.
    let mut read = |api: &Api, count: usize| {
        let mut stream =
            api.with_header("Last-Event-ID", &id).stream(&format!("/v1/events/stream?{EVENTS}"));
        assert_eq!(stream.status, 200);
        let events = std::iter::from_fn(|| stream.next_event()).filter(|it| it.event.is_none());
        for event in events.take(count) {
            seen.push(name(&event.data));
            id = event.id.unwrap();
        }
        seen.len()
    };
    let is_dead = AtomicBool::new(false);
    let count = std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            send_hooks(&apis[1..], |count| {
                count < 40 || (count < 999 && !is_dead.load(Ordering::Relaxed))
            })
        });
        let count = read(&apis[0], 80);
        masters[0].kill();
        is_dead.store(true, Ordering::Relaxed);
        sent.extend(sender.join().unwrap());
        count
    });
    let count = read(&apis[2], (sent.len() - count) / 2);
    read(&apis[1], sent.len() - count);
    seen.sort();
    assert_eq!(seen, Vec::from_iter(sent));

    let rest = |id: &str| apis[2].get(&format!("/v1/events?{EVENTS}&cursor={id}"));
    assert_eq!(rest(&id).ok().json()["items"], json!([]));
    assert_error(rest("e1.1..0123456789abcdef"), 410, "gone", "cannot continue");
}
