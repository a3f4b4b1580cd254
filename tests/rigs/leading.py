"""A real leader on a real store, without HTTP or agents."""

import asyncio

from packhorse.master.core.leader import Leader
from packhorse.master.crypto.keys import Keys
from packhorse.master.ha.leadership import Leadership
from packhorse.master.ha.peers import Peers
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.store.roster import Roster


class Agents:
    def __init__(self):
        self.told, self.dropped = [], False

    def prepare(self, cell, changes):
        pass

    def deliver(self, messages):
        self.told += messages.values()

    def begin_term(self):
        pass

    def end_term(self):
        self.dropped = True


async def take_charge(store, agents, home):
    leader, keys = Leader(store, Settings(), Policies()), Keys(home)
    leadership = Leadership(leader, keys, Peers("https://a", keys, Roster(store.engine)))
    serving = asyncio.create_task(leadership.serve(agents))
    await leadership.ready.wait()
    return leader, serving
