"""Which reports and panels list which results."""

from collections import defaultdict
from contextlib import suppress

from gateway.formats.fhir.incoming import observations
from gateway.formats.fhir.incoming.envelope import GROUP_OF
from gateway.formats.fhir.incoming.parsing import Fault, Resource
from gateway.formats.fhir.incoming.references import Deleted, References, Unresolved, located

MAX_LEVELS = 4


class Groups:
    def __init__(self, references: References) -> None:
        self._references = references
        self._members: dict[Resource, list[Resource]] = {}
        self._parents: dict[Resource, list[Resource]] = defaultdict(list)
        self._about_eyes: dict[Resource, bool] = {}
        self.missing: dict[Resource, Fault] = {}  # for each group, the first member that cannot be had
        # For each group about eyes, the members whose own codes show no eye exam.
        self.others: dict[Resource, list[Resource]] = defaultdict(list)

    def about_eyes(self, resource: Resource, level: int = 0) -> bool:
        """Whether its own codes, or its members', show an eye exam."""
        if resource not in self._about_eyes:
            own = self._about_eyes[resource] = observations.is_about_eyes(resource)
            if resource.kind in observations.RESULTS and not resource.is_echo:
                self._members[resource] = self._link(resource, own, level)
                self._about_eyes[resource] = own or bool(self._members[resource])
        return self._about_eyes[resource]

    def members(self, group: Resource) -> list[Resource]:
        """The group's members that are about eyes."""
        self.about_eyes(group)
        return self._members.get(group, [])

    def family(self, resource: Resource) -> list[Resource]:
        """The resource and all below it, each once."""
        family = {resource: None}
        level = [resource]
        while level:
            level = [*dict.fromkeys(m for group in level for m in self.members(group) if m not in family)]
            family |= dict.fromkeys(level)
        return list(family)

    def ancestors(self, resource: Resource, outside: bool) -> list[Resource]:
        """The panels and reports above it, nearest first. `outside` adds those in other messages."""
        ancestors: list[Resource] = []
        level = [resource]
        for _ in range(MAX_LEVELS):
            above = [group for one in level for group in self._parents[one] or self._sent_apart(one, outside)]
            level = [
                group for group in dict.fromkeys(above) if group is not resource and group not in ancestors
            ]
            ancestors += sorted(level, key=lambda group: group.kind == "DiagnosticReport")
        return ancestors

    def _link(self, group: Resource, about_eyes: bool, level: int) -> list[Resource]:
        members = []
        for index, reference in enumerate(observations.member_references(group)):
            where = f"{'hasMember' if group.kind == 'Observation' else 'result'}[{index}]"
            try:
                if level >= MAX_LEVELS:
                    raise Fault("too-long", f"panels are nested more than {MAX_LEVELS} deep", where)
                # On a shared feed, the members of a blood count are not worth fetching.
                member = self._references.nearby(group, reference)
                if member is None and about_eyes:
                    member = self._references.resolve(group, reference, where)
                if member and self.about_eyes(member, level + 1):
                    members.append(member)
                    self._parents[member].append(group)
                elif member and about_eyes and member.kind == "Observation":
                    self.others[group].append(member)
            except Deleted:
                continue
            except Fault as fault:
                self.missing.setdefault(group, Fault(fault.code, str(fault), where))
                if not isinstance(fault, Unresolved):
                    break
        return members

    def _sent_apart(self, member: Resource, outside: bool) -> list[Resource]:
        if not (outside and member.address and member.kind == "Observation"):
            return []
        group = self._references.outside(GROUP_OF + member.address)
        if group is None:
            return []
        # A later version of the group may have dropped this member.
        with suppress(Fault):
            places = [located(reference, group.base) for reference in observations.member_references(group)]
            if located(member.address) in places:
                return [group]
        return []
