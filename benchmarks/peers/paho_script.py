"""The script that `run` replaces: python paho_script.py PORT PROTOCOL MESSAGE_COUNT [DATABASE]

With a database, it commits each message. It prints one line after subscribing, and another before
it exits after MESSAGE_COUNT messages.
"""

import json
import sqlite3
import sys

import paho.mqtt.client as paho
from river import covariance

port = int(sys.argv[1])
protocol = sys.argv[2]
expected_count = int(sys.argv[3])
database = sqlite3.connect(sys.argv[4]) if len(sys.argv) > 4 else None
if database:
    database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE messages (payload BLOB)")
model = covariance.EwaCovariance()
row: dict[str, float] = {}
row_time = None
received_count = 0


def on_message(client, userdata, message):
    global row, row_time, received_count
    if database:
        with database:
            database.execute("INSERT INTO messages VALUES (?)", (message.payload,))
    reading = json.loads(message.payload)
    if reading["time"] != row_time:
        if row:
            model.update(row)
        row = {}
        row_time = reading["time"]
    row[reading["detector"]] = reading["count"]
    received_count += 1


version = paho.MQTTv5 if protocol == "5" else paho.MQTTv311
client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=version)
client.on_message = on_message
client.on_subscribe = lambda *_: print("subscribed", flush=True)
client.connect("127.0.0.1", port)
client.subscribe("traffic/#", 1)
while received_count < expected_count:
    client.loop()
print("done", flush=True)
