//! Files that Apache's `htpasswd` has written, and the limits on guessing.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use brine_harness::{Api, Fleet, Outcome, require};
use brine_runtime::process::which;
use serde_json::json;

use super::{api_settings, login, outcome};

#[test]
fn salted_hashes_are_accepted_weak_ones_refused_and_edits_apply_at_once() {
    require!(which("htpasswd".as_ref()).is_some(), "apache2-utils");
    let fleet = Fleet::new();
    let path = fleet.write("users", "# staff\n");
    let htpasswd = |flags: &str, rest: &[&str]| {
        Outcome::of(Command::new("htpasswd").args(flags.split(' ')).arg(&path).args(rest)).ok();
    };
    let password = "größer als 16: Zeichen";
    let strong = ["-bB", "-bm", "-b2", "-b5", "-b2 -r 1000", "-b5 -r 1000"];
    let flags = Vec::from_iter(strong.into_iter().chain(["-bs", "-bd", "-bp"]));
    for (n, flags) in flags.iter().enumerate() {
        htpasswd(flags, &[&format!("user{n}"), password]);
    }
    let rules = json!({"^filename": path, "^filetype": "htpasswd", "*": ["test.ping"]});
    let master = fleet.master("m1", api_settings(&fleet, "file", rules));
    let status = |user: &str, password: &str| login(&master, "file", user, password).status;
    for (n, flags) in flags.iter().enumerate() {
        let (user, expected) = (format!("user{n}"), if n < strong.len() { 200 } else { 401 });
        assert_eq!([status(&user, password), status(&user, "wrong")], [expected, 401], "{flags}");
    }
    master.wait_for_log("users, line 8: the hash is weak");
    assert!(!master.log().contains("größer"));
    assert_eq!(
        login(&master, "file", "nobody", password).body,
        login(&master, "file", "user0", "x").body
    );
    for (user, password) in [("USER0", password), ("user0 ", password), ("user0", "")] {
        assert_eq!(status(user, password), 401, "{user:?}");
    }

    assert_eq!(status("user0", password), 200);
    htpasswd("-bB", &["user0", "second"]);
    assert_eq!([status("user0", password), status("user0", "second")], [401, 200]);
    htpasswd("-D", &["user0"]);
    assert_eq!(status("user0", "second"), 401);

    let windows = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    fleet.write("users", Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes)));
    assert_eq!(outcome(&master, "file", "user1", password), json!(["user1", ["test.ping"]]));
    fs::remove_file(&path).unwrap();
    assert_eq!(status("user1", password), 503);
}

#[test]
fn parallel_guesses_wait_their_turn_and_the_user_at_their_address_still_signs_in() {
    let fleet = Fleet::new();
    let master = fleet.api_master("m1", json!({"alice": ["test.ping"]}), json!({}));
    let (api, began) = (Api::of(&master), Instant::now());
    std::thread::scope(|scope| {
        for guess in 0..13 {
            let guess =
                json!({"username": "alice", "password": format!("{guess}"), "eauth": "file"});
            let api = &api;
            scope.spawn(move || assert_eq!(api.post("/login", &guess).status, 401));
        }
        api.login("alice");
    });
    // Six guesses are free, and each one after them delays the next by 50 ms more.
    assert!(began.elapsed() > Duration::from_millis(50 + 100 + 150 + 200 + 250 + 300));
    api.login("alice");
}
