package wireup

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/weft/weft/internal/transport"
)

// disabledTransport is a transport that failed to start under Auto.
type disabledTransport struct {
	name  string
	cause error
}

// disableTransport removes a transport that failed to start. It returns an error if the user selected that transport.
func (c *Connector) disableTransport(name string, cause error) error {
	if c.config.Transport != Auto {
		return fmt.Errorf("transport %s: %w", name, cause)
	}
	c.local.transports = slices.DeleteFunc(c.local.transports, func(other string) bool { return other == name })
	c.disabled = append(c.disabled, disabledTransport{name, cause})
	return nil
}

func (c *Connector) logDisabledTransports() {
	for _, disabled := range c.disabled {
		level := slog.LevelWarn
		if _, notPresent := errors.AsType[transport.NotPresentError](disabled.cause); notPresent {
			level = slog.LevelDebug
		}
		c.acceptor.Log(level, "transport disabled", "transport", disabled.name, "cause", disabled.cause)
	}
}

// logLinkFailure logs that a transport failed for one peer. Under Auto the next transport is then tried.
func (c *Connector) logLinkFailure(name, peer string, cause error) {
	message := "transport failed for a peer"
	if c.config.Transport == Auto {
		message += "; falling back to the next"
	}
	c.acceptor.Log(slog.LevelWarn, message, "transport", name, "peer", peer, "cause", cause)
}

// recordSHMFailure makes later dials to rank skip shared memory, and logs cause once.
func (c *Connector) recordSHMFailure(rank int, cause error) {
	if _, known := c.shmFailures.LoadOrStore(rank, cause); !known {
		c.logLinkFailure(SHM, formatRank(rank), cause)
	}
}

// getSHMFailure returns the cause that recordSHMFailure was given for rank, or nil.
func (c *Connector) getSHMFailure(rank int) error {
	value, _ := c.shmFailures.Load(rank)
	cause, _ := value.(error)
	return cause
}

func formatRank(rank int) string { return fmt.Sprint("rank ", rank) }

// mappableLink is a socket link to a peer whose segments can still be mapped.
type mappableLink struct{ transport.Link }

func (l mappableLink) Capabilities() transport.Capabilities {
	capabilities := l.Link.Capabilities()
	capabilities.MayBeOvertaken = true
	return capabilities
}

// markMappable sets Capabilities.MayBeOvertaken on a link that replaces a shared-memory link.
func markMappable(link transport.Link) transport.Link {
	if link == nil || link.Capabilities().MayBeOvertaken {
		return link
	}
	return mappableLink{link}
}
