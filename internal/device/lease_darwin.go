package device

const receiveFlags = 0
