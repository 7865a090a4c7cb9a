use super::*;

fn network(address: &str) -> Network {
    Network::of(address.parse().unwrap())
}

/// Makes a queue so long that whatever has to pass it is refused at once.
fn congest(throttle: &Throttle, parts: &[&str], pace: Pace) -> Vec<Arc<Queue>> {
    let queue = throttle.queue(digest(parts), pace);
    queue.state.locked().failures = MAX_FAILURES;
    vec![queue; 1000]
}

async fn signs_in(throttle: &Throttle, user: &str, address: &str) -> bool {
    throttle.wait_for_turn("file", user, network(address)).await.map(Turn::succeed).is_ok()
}

#[tokio::test]
async fn guesses_wait_whatever_their_case_or_address_and_successes_are_free() {
    let throttle = Throttle::new();
    for _ in 0..50 {
        assert!(signs_in(&throttle, "alice", "192.0.2.1").await);
    }
    assert!(throttle.queues.locked().values().all(|queue| queue.failures() == 0));

    let began = Instant::now();
    for (host, name) in ["alice", "ALICE"].iter().cycle().take(11).enumerate() {
        // The guesser hangs up without waiting for the answer.
        let from = network(&format!("198.51.100.{host}"));
        drop(throttle.wait_for_turn("file", name, from).await.unwrap());
    }
    assert!(began.elapsed() >= Duration::from_millis(50 + 100 + 150 + 200));
    assert!(signs_in(&throttle, "alice", "203.0.113.1").await);
    assert!(throttle.queue(digest(&["file", "alice"]), USER).failures() >= 10);
}

#[tokio::test]
async fn a_flood_does_not_reach_a_user_on_a_usual_network() {
    let throttle = Throttle::new();
    assert!(signs_in(&throttle, "alice", "2001:db8:1:1::1").await);
    let _at_her_name = congest(&throttle, &["file", "alice"], USER);
    let _from_her_network = congest(&throttle, &["2001:db8:1::"], NETWORK);
    assert!(signs_in(&throttle, "alice", "2001:db8:1:2::9").await);
    assert!(!signs_in(&throttle, "alice", "2001:db8:2::1").await);
    assert!(!signs_in(&throttle, "bob", "2001:db8:1:ffff::1").await);
    assert!(signs_in(&throttle, "bob", "::ffff:192.0.2.1").await);
    assert_eq!(network("::ffff:192.0.2.1"), network("192.0.2.1"));
}

#[test]
fn the_table_is_bounded_and_keeps_the_names_with_most_failures() {
    let throttle = Throttle::new();
    drop(congest(&throttle, &["file", "alice"], USER));
    for name in 0..2 * MAX_QUEUES {
        throttle.queue(digest(&["file", &name.to_string()]), USER).state.locked().failures = 1;
    }
    assert!(throttle.queues.locked().len() <= MAX_QUEUES);
    assert!(throttle.queue(digest(&["file", "alice"]), USER).failures() > 50);
}
