//! The real libpam, which pam_wrapper and nss_wrapper point at the test's own services and users.

use std::fs;

use brine_harness::{Fleet, require};
use serde_json::json;

use super::{api_settings, outcome, reconfigure};

#[test]
fn pam_checks_the_password_and_the_account_and_a_stuck_module_is_given_up() {
    let libraries = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let wrappers = ["pam", "nss"].map(|name| format!("{libraries}/lib{name}_wrapper.so"));
    require!(
        wrappers.iter().all(|it| fs::exists(it).unwrap()),
        "libpam-wrapper and libnss-wrapper"
    );
    let fleet = Fleet::new();
    let services = fleet.dir().join("pam.d");
    fs::create_dir(&services).unwrap();
    // pam_matrix admits an account only to the service on its line.
    let passwords = fleet.write("passdb", "alice:a-secret:brine\nbob:b-secret:sshd\n");
    let matrix = format!("{libraries}/pam_wrapper/pam_matrix.so passdb={}", passwords.display());
    fleet.write("pam.d/brine", format!("auth required {matrix}\naccount required {matrix}\n"));
    fleet.write("pam.d/stuck", "auth required pam_exec.so /bin/sleep 3\n");
    fleet.write("pam.d/broken", "auth required pam_missing.so\n");
    let nullok = "auth required pam_unix.so nullok\naccount required pam_permit.so\n";
    fleet.write("pam.d/nullok", nullok);
    let users =
        fleet.write("passwd", "alice:x:4001:4001::/:/bin/sh\ncarol::4003:4001::/:/bin/sh\n");
    let groups = fleet.write("group", "staff:x:4001:\nops:x:4002:alice\nwheel:x:4003:bob\n");

    let rules =
        json!({"staff%": ["test.ping"], "ops%": ["pkg.*"], "wheel%": [".*"], "bob": [".*"]});
    let mut master = fleet.prepare_master("m1", api_settings(&fleet, "pam", rules));
    master.configure(json!({"auth.pam.service": "brine"}));
    master.set_env("LD_PRELOAD", &wrappers.join(" "));
    master.set_env("PAM_WRAPPER", "1");
    master.set_env("PAM_WRAPPER_SERVICE_DIR", services.to_str().unwrap());
    master.set_env("NSS_WRAPPER_PASSWD", users.to_str().unwrap());
    master.set_env("NSS_WRAPPER_GROUP", groups.to_str().unwrap());
    master.start();

    let alice = json!(["alice", ["pkg.*", "test.ping"]]);
    assert_eq!(outcome(&master, "pam", "alice", "a-secret"), alice);
    for (user, password) in [("alice", "wrong"), ("alice\0", "a-secret"), ("bob", "b-secret")] {
        assert_eq!(outcome(&master, "pam", user, password), 401, "{user:?}");
    }
    reconfigure(&mut master, json!({"auth.pam.service": "nullok"}));
    assert_eq!(outcome(&master, "pam", "carol", "anything"), 401);
    reconfigure(&mut master, json!({"auth.pam.service": "broken"}));
    assert_eq!(outcome(&master, "pam", "alice", "a-secret"), 503);
    reconfigure(&mut master, json!({"auth.pam.service": "stuck", "auth.pam.timeout": 0.3}));
    assert_eq!(outcome(&master, "pam", "alice", "a-secret"), 503);
    master.wait_for_log("it did not answer within auth.pam.timeout");
    assert!(!master.log().contains("a-secret"));
    master.stop();
}
