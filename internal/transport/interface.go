package transport

import "github.com/weft/weft/internal/poller"

// Interface is one transport of one endpoint. It finds the armed links that have events,
// with one poll however many they are. Its methods are not called concurrently with each other,
// or with SetOwner, Arm, Disarm or Close of its links, except for HasReady.
type Interface interface {
	// Poll appends the owners of the links that have events, each of which must then be disarmed with signaled
	// set. An owner may appear twice. Peer failures and RingDoorbell may be found only if checkDescriptor is set.
	Poll(owners []Owner, checkDescriptor bool) []Owner
	// HasReady reports whether Poll is known to have an event. It costs at most a few loads.
	HasReady() bool
	// Arm prepares for sleep once every link is armed, or reports false if Poll must come first.
	// Until a link is disarmed, each event then makes the descriptor readable.
	Arm() bool
	// Descriptor returns the descriptor to sleep on, or -1 if the endpoint's poller has it already.
	Descriptor() int
}

// EventSet is the methods of a poller.Set.
type EventSet interface {
	Watch(fd int, mode poller.Mode) error
	Unwatch(fd int)
	Ready() []int
}

// DescriptorSet is the Interface of the links that have a descriptor each, and no Capabilities.Interface.
type DescriptorSet struct {
	events EventSet
	owners map[int]Owner
}

// NewDescriptorSet returns an empty set that has events to itself.
func NewDescriptorSet(events EventSet) *DescriptorSet {
	return &DescriptorSet{events: events, owners: map[int]Owner{}}
}

// Add adds a link. Remove must follow, even after an error.
func (s *DescriptorSet) Add(link *Capabilities, owner Owner) error {
	s.owners[link.Descriptor] = owner
	if link.AlwaysWatched {
		return s.events.Watch(link.Descriptor, poller.WhileReadable)
	}
	return nil
}

// Watch follows an Arm of link that returned result.
func (s *DescriptorSet) Watch(link *Capabilities, result ArmResult) error {
	switch {
	case link.AlwaysWatched:
		return nil
	case result == ArmedForReadWrite:
		return s.events.Watch(link.Descriptor, poller.OnceReadableOrWritable)
	}
	return s.events.Watch(link.Descriptor, poller.OnceReadable)
}

// Remove removes a link before it is closed.
func (s *DescriptorSet) Remove(link *Capabilities) {
	s.events.Unwatch(link.Descriptor)
	delete(s.owners, link.Descriptor)
}

// Poll implements Interface. It is a system call unless the set is empty.
func (s *DescriptorSet) Poll(owners []Owner, _ bool) []Owner {
	if len(s.owners) > 0 {
		for _, descriptor := range s.events.Ready() {
			owners = append(owners, s.owners[descriptor])
		}
	}
	return owners
}

// HasReady implements Interface. Only the kernel knows, so it reports false.
func (*DescriptorSet) HasReady() bool { return false }

// Arm implements Interface.
func (*DescriptorSet) Arm() bool { return true }

// Descriptor implements Interface.
func (*DescriptorSet) Descriptor() int { return -1 }
