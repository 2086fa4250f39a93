package rpc

import (
	"cmp"
	"context"
	"sync"

	"github.com/weft/weft"
)

// A Group lets the members of a team call each other.
type Group struct {
	team   *weft.Team
	server *Server
	config clientConfig
	// limits has those of each member's server.
	limits []limits

	// mu guards the rest. Each connection is made at its first use.
	mu       sync.Mutex
	clients  []*Client
	conns    []*serverConn
	isClosed bool
}

// Join is a collective that lets every member of team call the server of any, its own included. A member that
// only makes calls passes a nil server. The group has a duplicate of the team, so the program's own messages are unaffected.
func Join(ctx context.Context, team *weft.Team, server *Server, opts ...ClientOption) (*Group, error) {
	if server == nil {
		server = NewServer()
	}
	config, configErr := loadClientConfig(opts)
	configErr = cmp.Or(server.configErr, configErr)
	own := server.config.limits
	if configErr != nil {
		own = limits{}
	}
	size := team.Size()
	g := &Group{
		server: server, config: config,
		limits: make([]limits, size), clients: make([]*Client, size), conns: make([]*serverConn, size),
	}
	if err := weft.Allgather(ctx, team, g.limits, []limits{own}); err != nil {
		return nil, err
	}
	for rank, l := range g.limits {
		if l == (limits{}) {
			return nil, cmp.Or(configErr, Errorf(InvalidArgument, "rank %d has an invalid option", rank))
		}
	}
	var err error
	g.team, err = team.Duplicate(ctx)
	if err != nil {
		return nil, err
	}
	g.team.Handle(toServer, func(m *weft.Message) { g.onRequest(m.From, m.Header, m.Payload) })
	g.team.Handle(toClient, func(m *weft.Message) { g.Client(m.From).conn.Load().onFrame(m.Header, m.Payload) })
	return g, nil
}

// Client returns the client for the member with the given rank, and panics if there is no such rank. Once that member has
// failed, or closed its endpoint or its server, its calls fail with Unavailable. Calls between the other members are not affected.
func (g *Group) Client(rank int) *Client {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.clients[rank] == nil {
		client := newClient(g.team.Endpoint(), "", g.config)
		conn := newClientConn(client, g.team, rank)
		conn.setLimits(g.limits[rank])
		client.conn.Store(conn)
		if g.isClosed {
			client.closeInJob()
		}
		client.goroutines.Go(conn.watch)
		g.clients[rank] = client
	}
	return g.clients[rank]
}

// closeInJob fails the calls before the closing of the team can give them another error.
func (c *Client) closeInJob() {
	c.conn.Load().fail(errClientClosed)
	c.markClosed()
}

func (g *Group) onRequest(from int, header, payload []byte) {
	g.mu.Lock()
	if g.conns[from] == nil && !g.isClosed {
		g.conns[from] = g.server.newConn(g.team, from)
		if g.conns[from] != nil {
			go g.conns[from].runInJob()
		}
	}
	conn := g.conns[from]
	g.mu.Unlock()
	var f frame
	if conn != nil {
		conn.onFrame(header, payload)
	} else if f.parse(header, payload) == nil && f.kind == openFrame {
		l := newLink(g.team, from, toClient)
		l.rejectCall(f.id, errShuttingDown)
	}
}

// Close is a collective. It serves calls until every member has called it, and then cancels any that remain
// and frees the group, even if it returns an error. It does not shut the server down, nor wait for canceled handlers.
func (g *Group) Close(ctx context.Context) error {
	err := g.team.Barrier(ctx)
	g.mu.Lock()
	g.isClosed = true
	for rank, client := range g.clients {
		if client != nil {
			client.closeInJob()
		}
		if conn := g.conns[rank]; conn != nil {
			conn.close()
		}
	}
	g.mu.Unlock()
	return cmp.Or(err, g.team.Close(ctx))
}
