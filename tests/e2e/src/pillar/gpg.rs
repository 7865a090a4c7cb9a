//! Which gpg messages count as successfully decrypted.

use super::*;

/// The keyrings of the master and of a sender that it does not know.
struct Keyrings {
    keys: Keyring,
    sender: Keyring,
    minion: Minion,
    fleet: Fleet,
    _senders_fleet: Fleet,
}

impl Keyrings {
    fn new() -> Self {
        let (fleet, _senders_fleet) = (Fleet::new(), Fleet::new());
        let (keys, sender) = (Keyring::new(&fleet), Keyring::new(&_senders_fleet));
        fleet.write("public", keys.run("gpg", &["-a", "--export"]).ok().stdout);
        let roots = json!({"base": [fleet.dir().join("pillar")]});
        let minion =
            fleet.prepare_minion("a", &[], json!({"pillar_roots": roots, "gpg_keydir": keys.0}));
        Self { keys, sender, minion, fleet, _senders_fleet }
    }

    /// The last flag must be the one that takes the master's key file.
    fn message(&self, text: &str, flags: &[&str]) -> Vec<u8> {
        let [public, out] = ["public", "message"].map(|name| self.fleet.dir().join(name));
        let plain = self.fleet.write("plain", text);
        let [public, to, plain] = [&public, &out, &plain].map(|path| path.to_str().unwrap());
        let arguments = [&["--batch", "--yes", "-z0", "-o", to], flags, &[public, plain]];
        self.sender.run("gpg", &arguments.concat()).ok();
        fs::read(out).unwrap()
    }

    fn read(&self, message: &[u8]) -> Outcome {
        let file = self.fleet.write("packets", message);
        let armor = self.keys.run("gpg", &["-o-", "--enarmor", file.to_str().unwrap()]).ok().stdout;
        let app = format!("#!json|gpg\n{}", json!({"v": armor.replace("ARMORED FILE", "MESSAGE")}));
        write_tree(&self.fleet.dir().join("pillar"), [TOP, ("app.sls", &app)]);
        self.minion.call(&["--local", "--out=json", "pillar.get", "v", "unmask=True"])
    }
}

#[test]
fn a_message_is_decrypted_regardless_of_its_signer_and_other_recipients() {
    let keyrings = Keyrings::new();
    let cases = [&["-sef"][..], &["-se", "-r", "test", "-f"], &["-e", "-R", "test", "-F"]];
    for flags in cases {
        let read = keyrings.read(&keyrings.message("one\ntwo\n", flags));
        assert_eq!(read.ok().json()["local"], "one\ntwo", "{flags:?}");
    }
}

#[test]
fn a_message_that_is_cut_changed_or_extended_is_an_error_though_gpg_prints_text() {
    let keyrings = Keyrings::new();
    let text = "secret ".repeat(10_000);
    for flags in [&["-sef"][..], &["-e", "-R", "test", "-F"]] {
        let whole = keyrings.message(&text, flags);
        let mut changed = whole.clone();
        changed[whole.len() / 2] ^= 1;
        let plain_packet = b"\xcb\x0ab\0\0\0\0\0more";
        for message in [&whole[..whole.len() - 100], &changed, &[&whole[..], plain_packet].concat()]
        {
            keyrings.read(message).fails(1, "there is no pillar").fails(1, "gpg cannot decrypt");
        }
    }
}
