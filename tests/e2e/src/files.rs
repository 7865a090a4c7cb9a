//! The file server.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use brine_harness::{Fleet, Minion, Relay, Repository};
use serde_json::json;

#[track_caller]
fn fetch(minion: &Minion, arguments: &[&str]) -> String {
    let path = minion.answer(&[&["cp.cache_file"], arguments].concat());
    fs::read_to_string(path.as_str().unwrap()).unwrap()
}

#[test]
fn a_file_of_several_messages_arrives_whole_and_is_not_sent_again_until_it_changes() {
    let fleet = Fleet::new();
    fs::create_dir(fleet.dir().join("root")).unwrap();
    let master = fleet.master("m1", json!({"file_roots": {"base": [fleet.dir().join("root")]}}));
    let relay = Relay::new(fleet.free_address(), master.address());
    let minion = fleet.prepare_minion("web", &[], json!({"master": relay.address()}));
    for size in [0, 1 << 20, (9 << 20) + 1] {
        let content = String::from_iter((0..size).map(|n: u32| char::from(b'a' + (n % 23) as u8)));
        fleet.write("root/big", &content);
        assert!(fetch(&minion, &["salt://big"]) == content, "{size}");
    }
    let before = relay.bytes_down();
    let cached = minion.answer(&["cp.cache_file", "salt://big"]);
    assert!(relay.bytes_down() - before < 10_000);

    fs::write(cached.as_str().unwrap(), "tampered").unwrap();
    assert_eq!(fetch(&minion, &["salt://big"]).len(), (9 << 20) + 1);
    fs::remove_file(fleet.dir().join("root/big"))
        .and_then(|()| fs::create_dir(fleet.dir().join("root/big")))
        .unwrap();
    fleet.write("root/big/now", "a folder");
    assert_eq!(fetch(&minion, &["salt://big/now"]), "a folder");
}

#[test]
fn no_path_escapes_a_root_with_or_without_a_master() {
    let fleet = Fleet::new();
    let root = fleet.dir().join("root");
    fs::create_dir_all(root.join("conf")).unwrap();
    fleet.write("root/conf/app", "inside");
    symlink(fleet.write("secret", "outside"), root.join("out")).unwrap();
    symlink("conf", root.join("in")).unwrap();
    nix::unistd::mkfifo(&root.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let roots = json!({"file_roots": {"base": [root]}});
    let master = fleet.master("m1", roots.clone());
    let minion = fleet.prepare_minion("web", &[&master], roots);
    for flags in [&[][..], &["--local"]] {
        let call = |arguments: &[&str]| minion.call(&[flags, arguments].concat());
        for (url, why) in [
            ("salt://../secret", "out of the root"),
            ("salt://out", "out of the root"),
            ("salt://pipe", "not a regular file"),
            ("salt://conf", "there is no file"),
            ("salt://conf/app?saltenv=dev", "no environment"),
            ("salt://conf/app?saltenv=..", "not a valid environment"),
            ("conf/app", "salt://"),
        ] {
            call(&["cp.cache_file", url]).fails(1, why);
        }
        let listed = call(&["--out=json", "cp.list_master", "prefix=in"]).ok().json();
        assert_eq!(listed["local"], json!(["in/app"]));

        let dest = fleet.dir().join(format!("new{}/app", flags.len()));
        let get = ["cp.get_file", "salt://in/app", dest.to_str().unwrap(), "makedirs=True"];
        call(&get[..3]).fails(1, "makedirs=True");
        call(&get).ok();
        fs::set_permissions(&dest, fs::Permissions::from_mode(0o440)).unwrap();
        call(&get).ok();
        assert_eq!(
            (
                fs::read_to_string(&dest).unwrap(),
                dest.metadata().unwrap().permissions().mode() & 0o777
            ),
            ("inside".into(), 0o440)
        );
    }
}

#[test]
fn branches_and_tags_are_environments_and_backends_are_searched_in_order() {
    let fleet = Fleet::new();
    let (states, formula) = (Repository::new(&fleet, "states"), Repository::new(&fleet, "formula"));
    states.commit(&[("salt/motd", "v1"), ("salt/both", "git"), ("README", "not served")]);
    states.git(&["tag", "-am", "First", "v1"]);
    states.git(&["branch", "feature/x"]);
    states.commit(&[("salt/motd", "main"), ("salt/both", "git")]);
    formula.commit(&[("init.sls", "formula")]);
    fs::create_dir(fleet.dir().join("root")).unwrap();
    fleet.write("root/both", "roots");
    let master = fleet.master("m1", json!({
        "fileserver_backend": ["roots", "git"], "file_roots": {"base": [fleet.dir().join("root")]}, "gitfs_base": "main",
        "gitfs_remotes": [{states.url(): [{"root": "salt"}]}, {formula.url(): [{"mountpoint": "salt://nginx"}]}],
    }));
    let minion = fleet.minion("web", &[&master], json!({}));
    assert_eq!(master.answer(&["fileserver.envs"]), json!(["base", "feature/x", "v1"]));
    assert_eq!(master.answer(&["fileserver.file_list"]), json!(["both", "motd", "nginx/init.sls"]));
    assert_eq!(master.job(&["web", "cp.list_master", "v1"]), json!({"web": ["both", "motd"]}));
    assert_eq!(fetch(&minion, &["salt://both"]), "roots");
    assert_eq!(fetch(&minion, &["salt://motd", "saltenv=feature/x"]), "v1");
    assert_eq!(fetch(&minion, &["salt://nginx/init.sls"]), "formula");

    states.commit(&[("salt/motd", "new")]);
    assert_eq!(fetch(&minion, &["salt://motd"]), "main");
    master.answer(&["fileserver.update"]);
    assert_eq!(fetch(&minion, &["salt://motd"]), "new");
    formula.git(&["branch", "-m", "renamed"]);
    master.run(&["fileserver.update"]).fails(1, "has no branch or tag main");
    minion.call(&["cp.cache_file", "salt://motd"]).fails(1, "has no branch or tag main");
}
