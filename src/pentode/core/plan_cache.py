"""A bounded cache for what follows from the layout of a call's operands."""

from collections.abc import Hashable
from typing import TypeVar

Plan = TypeVar("Plan")


class PlanCache(dict[Hashable, Plan]):
    """A hit is a dict's `get`, with no record of use. So a full cache starts afresh, which compiles nothing again."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def add(self, key: Hashable, plan: Plan) -> Plan:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = plan
        return plan
