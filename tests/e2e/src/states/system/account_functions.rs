//! The `user.*`, `group.*` and `shadow.*` functions that change one attribute.

use brine_harness::Sandbox;
use serde_json::json;

use super::Host;

#[test]
fn each_attribute_of_an_account_has_its_function() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    for call in [
        "user.add ann local=False",
        "group.add crew 4100",
        "group.chgid crew 4101",
        "user.chuid ann 4000",
        "user.chgid ann crew",
        "user.chshell ann /bin/bash",
        "user.chhome ann /srv/ann persist=True",
        "user.chfullname ann Ann",
        "user.chworkphone ann 007",
        "user.rename ann bea",
        "group.members crew root,bea",
        "shadow.set_password bea $6$salt$hash",
        "shadow.lock_password bea",
        "shadow.set_maxdays bea 90",
        "shadow.set_date bea 100",
        "shadow.set_expire bea 2030-01-01",
    ] {
        host.assert_answers(&[(call, json!(true))]);
    }
    assert_eq!(
        host.sh("getent passwd bea; getent group crew; ls /srv/ann/.profile"),
        "bea:x:4000:4101:Ann,,007:/srv/ann:/bin/bash\ncrew:x:4101:root,bea\n/srv/ann/.profile"
    );
    let hash = host.sh("openssl passwd -5 -salt pepper word");
    host.assert_answers(&[
        ("user.primary_group bea", json!("crew")),
        (
            "shadow.info bea",
            json!({"passwd": "!$6$salt$hash", "max": 90, "lstchg": 100, "expire": 21915}),
        ),
        ("shadow.info ghost", json!({"name": "", "passwd": ""})),
        ("shadow.gen_password word pepper sha256", json!(hash)),
        ("shadow.unlock_password bea", json!(true)),
        ("shadow.del_password bea", json!(true)),
        ("shadow.lock_password bea", json!(true)),
        ("shadow.unlock_password bea", json!(false)),
        ("shadow.info bea", json!({"passwd": "!"})),
    ]);
    host.call(&["shadow.set_password", "bea", "x\nroot:y"]).fails(1, "one line");
    host.call(&["user.chfullname", "bea", "a,b"]).fails(1, "comma");
    host.assert_unchanged("user.present name: bea, win_description: x, local: false");
    host.assert_all_fail(&[("group.present name: new, local: true", "`local`")]);
}
