"""Puts a broker's refusal into words: its own reason, then the next step."""

import ssl

from paho.mqtt.reasoncodes import ReasonCode

from treecast_core.errors import printable, reason

MAX_REASON_CHARACTERS = 200
HUNG_UP = "it closed the connection and gave no reason; see its log"
NOT_AUTHORIZED = 0x87
TEMPORARY = (0x89, 0x96, 0x97)  # The broker is busy, or we are over its rate or quota.

CHECK_ACL = "check its ACL against docs/own-broker.md"
CHECK_LOGIN = "check broker.username and broker.password, and that it admits this certificate and client id"
SEE_LOG = "see the broker's log"
NEXT_STEPS = {
    code: step
    for codes, step in (
        ((0x84,), "set broker.protocol to a version that it speaks, 5 or 3.1.1"),
        ((0x85,), "let it accept client ids of the form FLEET:ID, or use shorter names"),
        ((0x86, 0x8C), CHECK_LOGIN),
        ((NOT_AUTHORIZED, 0x8F, 0x90), CHECK_ACL),
        ((0x88, 0x89, 0x8B, 0x8D, 0x9F, 0xA0), "we will try again"),
        ((0x8A, 0x98), "ask the broker's operator"),
        ((0x8E,), "another client has this client id, so look for a copy of this folder that is also running"),
        ((0x93, 0x96), "lower broker.publish_rate, or raise the broker's limit"),
        ((0x95,), "let it accept packets of 512 kB"),
        ((0x97,), "raise the account's quota, or lower broker.publish_rate"),
        ((0x9A, 0x9B, 0x9E, 0xA2), "treecast needs retained messages, QoS 1 and wildcards, so turn them on"),
        ((0x9C, 0x9D), "set broker.host to the server that it has moved to"),
    )
    for code in codes
}


def explain_code(code: ReasonCode, properties: object, *, connecting: bool = False) -> str:
    said = (getattr(properties, name, "") for name in ("ReasonString", "ServerReference"))
    words = ": ".join([str(code), *(printable(text[:MAX_REASON_CHARACTERS]) for text in said if text)])
    if connecting and code.value == NOT_AUTHORIZED:
        return f"({words}); {CHECK_LOGIN}"
    # The only refusal of a subscription in MQTT 3.1.1 has no cause, and is nearly always the ACL's.
    return f"({words}); {NEXT_STEPS.get(code.value, SEE_LOG if connecting else f'{SEE_LOG}, and {CHECK_ACL}')}"


def explain_error(error: OSError) -> str:
    """For a failure below MQTT, on any of our TLS connections."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not one we trust ({error.verify_message}). Is this another fleet's?"
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionResetError | BrokenPipeError):
        return HUNG_UP
    if not isinstance(error, ssl.SSLError):
        return reason(error)
    words = (getattr(error, "reason", None) or reason(error)).lower().replace("_", " ")
    if "alert" in words and any(sign in words for sign in ("certificate", "unknown ca", "denied", "decrypt error")):
        return (
            f"it refuses our certificate ({words}). If this device was revoked or replaced, enrol it again; "
            "if not, check that the server trusts the fleet's ca.crt and has a current revocation list"
        )
    return f"TLS failed ({words}). Check that this port speaks TLS 1.3, and see the server's log"
