use std::time::Duration;

use brine_wire::KeyPair;
use brine_wire::link::packet::Request;
use brine_wire::link::sign_on::Port;
use brine_wire::link::zmtp;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[derive(Serialize, Deserialize)]
enum Earlier {
    Echo(String),
}

#[derive(Serialize, Deserialize)]
enum Later {
    Echo(String),
    Added(u8),
}

impl Request for Later {
    type Message = Self;
    type Reply = String;
}

fn credentials() -> Credentials<()> {
    Credentials::new(Port::Minions, KeyPair::generate(), (), Duration::from_secs(5))
}

fn listen(host: &str) -> (Listener, Address) {
    let listener = Listener::bind(format!("{host}:0").parse().unwrap()).unwrap();
    let address = listener.address().to_string().parse().unwrap();
    (listener, address)
}

async fn sessions(host: &str) -> (Session<Later, ()>, Session<(), Earlier>) {
    let (mut listener, address) = listen(host);
    let (caller, callee) = tokio::join!(
        async { credentials().initiate::<(), _, _>(dial(&address).await?, |_| Ok(())).await },
        async { credentials().respond::<(), _, _>(listener.accept().await.unwrap()).await },
    );
    (caller.unwrap().1, callee.unwrap().1)
}

async fn echo(mut session: Session<(), Earlier>) -> LinkError {
    loop {
        match session.receive().await {
            Ok(Incoming { message: Earlier::Echo(text), responder }) => {
                responder.reply::<Later>(&text)
            }
            Err(reason) => return reason,
        }
    }
}

#[tokio::test]
async fn more_requests_than_any_queue_holds_are_all_answered_over_both_families() {
    for host in ["127.0.0.1", "[::1]"] {
        let (caller, callee) = sessions(host).await;
        callee.sender.admit();
        let callee = tokio::spawn(echo(callee));
        let mut replies = Vec::new();
        for n in 0..10 {
            replies.push(
                caller.sender.start(Later::Echo(n.to_string().repeat(4 << 20))).await.unwrap(),
            );
        }
        for (n, reply) in replies.into_iter().enumerate() {
            assert!(reply.await.unwrap() == n.to_string().repeat(4 << 20));
        }
        drop(caller);
        assert!(matches!(callee.await.unwrap(), LinkError::Closed));
    }
}

#[tokio::test]
async fn a_request_of_a_later_release_is_unsupported_and_the_session_goes_on() {
    let (caller, callee) = sessions("127.0.0.1").await;
    tokio::spawn(echo(callee));
    assert!(matches!(caller.sender.call(Later::Added(1)).await, Err(CallError::Unsupported)));
    assert_eq!(caller.sender.call(Later::Echo("still".into())).await.unwrap(), "still");
}

#[tokio::test]
async fn a_caller_that_is_not_admitted_cannot_send_more_than_4_kib() {
    let (caller, callee) = sessions("127.0.0.1").await;
    let (reply, reason) =
        tokio::join!(caller.sender.call(Later::Echo("x".repeat(5000))), echo(callee));
    assert!(matches!(reply, Err(CallError::Link(LinkError::Closed))));
    assert!(matches!(reason, LinkError::Frame(zmtp::FrameError::TooLarge { limit: 4096, .. })));
}

#[tokio::test]
async fn a_closed_port_is_known_at_once() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert!(matches!(dial(&closed.to_string().parse().unwrap()).await, Err(LinkError::Refused)));
}

#[tokio::test]
async fn an_endless_answer_ends_the_callers_connection() {
    let impostor = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = impostor.local_addr().unwrap().to_string().parse().unwrap();
    let mut connection = dial(&address).await.unwrap();
    let (mut stream, _) = impostor.accept().await.unwrap();
    stream.write_all(&[&zmtp::greeting()[..], &[1, 1, 0]].concat()).await.unwrap();
    assert!(matches!(connection.receive().await, Err(LinkError::Frame(zmtp::FrameError::Form))));
    let _ = stream.read_to_end(&mut Vec::new()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stock_dealer_can_talk_to_a_listener() {
    let (mut listener, address) = listen("127.0.0.1");
    let dealer = zmq::Context::new().socket(zmq::DEALER).unwrap();
    dealer.connect(&format!("tcp://{address}")).unwrap();
    dealer.send(&[7; 300][..], 0).unwrap();
    let mut connection = listener.accept().await.unwrap();
    assert_eq!(connection.receive().await.unwrap(), [7; 300]);
    connection.send(b"back");
    assert_eq!(dealer.recv_bytes(0).unwrap(), b"back");
}

#[tokio::test]
async fn a_busy_caller_still_gets_the_last_frame_and_the_close() {
    use std::io::{Read, Write};

    use brine_wire::link::zmtp;

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string().parse().unwrap();
    for _ in 0..20 {
        let mut connection = dial(&address).await.unwrap();
        let (mut stream, _) = listener.accept().unwrap();
        // These calls block the only thread, so libzmq sees the close before anything is read from
        // it.
        stream.write_all(&[zmtp::greeting(), zmtp::frame(b"bye")].concat()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let _ = stream.read_to_end(&mut Vec::new());

        let received = async { (connection.receive().await, connection.receive().await) };
        let received = tokio::time::timeout(Duration::from_secs(30), received).await.unwrap();
        assert!(
            matches!(&received, (Ok(word), Err(LinkError::Closed)) if word == b"bye"),
            "{received:?}"
        );
    }
}
