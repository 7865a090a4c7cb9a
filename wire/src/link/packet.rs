//! The plaintext of a session message: a request, a notice or a reply.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec;

/// A message that expects a reply. `Message` is the enum of all messages that its receiver accepts.
pub trait Request: Into<Self::Message> {
    type Message;
    type Reply: Serialize + DeserializeOwned;
}

/// Lists the reply types of a set of messages, which the set's enum does not name.
pub trait ReplyVisitor {
    fn visit<Reply: Serialize + DeserializeOwned>(&mut self, request: &'static str);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A one-way message.
    Notice,
    Request,
    Reply,
    /// The request was understood but failed. The body is the reason, as text.
    Failure,
    /// The receiver's release does not know the request.
    Unsupported,
}

/// A kind (one byte), the number that pairs a reply with its request (u64), and a body.
#[derive(Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub kind: Kind,
    pub number: u64,
    pub body: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn encode<T: Serialize + ?Sized>(kind: Kind, number: u64, body: &T) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(128);
        bytes.push(kind as u8);
        bytes.extend_from_slice(&number.to_le_bytes());
        codec::encode_into(&mut bytes, body);
        bytes
    }

    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let kinds = [Kind::Notice, Kind::Request, Kind::Reply, Kind::Failure, Kind::Unsupported];
        let (&kind, rest) = bytes.split_first()?;
        let (number, body) = rest.split_first_chunk()?;
        Some(Self {
            kind: *kinds.get(usize::from(kind))?,
            number: u64::from_le_bytes(*number),
            body,
        })
    }
}

/// Declares the enum of messages that one role accepts. `-> Reply` makes a message a [`Request`].
/// `as "Name"` gives a message's name on the wire, if that is not its variant's.
macro_rules! messages {
    ($(#[$doc:meta])* $set:ident { $($variant:ident $(as $released:literal)? ($body:ty) $(-> $reply:ty)?,)* }) => {
        $(#[$doc])*
        #[derive(Debug, serde::Serialize, serde::Deserialize)]
        pub enum $set {
            $($(#[serde(rename = $released)])? $variant($body),)*
        }
        impl $set {
            /// Calls the visitor with the reply type of each request.
            pub fn visit_replies(visitor: &mut impl $crate::link::packet::ReplyVisitor) {
                $(
                    let _name = [$($released,)? stringify!($variant)][0];
                    $(visitor.visit::<$reply>(_name);)?
                )*
            }
        }
        $(
            impl From<$body> for $set {
                fn from(body: $body) -> Self {
                    Self::$variant(body)
                }
            }
            $(impl $crate::link::packet::Request for $body {
                type Message = $set;
                type Reply = $reply;
            })?
        )*
    };
}
pub(crate) use messages;
